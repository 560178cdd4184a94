// Blocks that read each other's shared memory. Where a GPU has no clusters, a block is alone in one.
#pragma once

#include "backends/gpu/vendor.h"

namespace ferrule::gpu {

template <class Kernel, class Hardware = Vendor>
int MostClusterBlocks() {
  if constexpr (Hardware::kHasClusters) return Hardware::template MostClusterBlocks<Kernel>();
  return 1;
}

template <class Hardware = Vendor>
FERRULE_DEVICE void ClusterBarrier(int blocks) {
  if constexpr (Hardware::kHasClusters) {
    if (blocks > 1) return Hardware::ClusterBarrier();
  }
  __syncthreads();
}

// The same variable as `own`, in another of the cluster's blocks.
template <class T, class Hardware = Vendor>
FERRULE_DEVICE T ReadInBlock(const T& own, int block, int blocks) {
  if constexpr (Hardware::kHasClusters) {
    if (blocks > 1) return *Hardware::InClusterBlock(&own, block);
  }
  return own;
}

}  // namespace ferrule::gpu
