// All that kernels know of their vendor. The build names one header of vendors/, which gives:
//
//   FERRULE_GPU_API(Name)  the runtime's cudaName, mcName and so on
//   Vendor                 the lane count, a shuffle, 16-bit rounding, its BLAS, and how to launch
//
// GPU sources include this before any header of core/.
#pragma once

#include <cstdint>

#include "ferrule/ferrule.h"

namespace ferrule::gpu {

struct Grid {
  int64_t blocks;
  int threads;
  int cluster_blocks = 1;  // How many neighbouring blocks can read each other's shared memory.
};

}  // namespace ferrule::gpu

#include FERRULE_GPU_VENDOR

#define FERRULE_DEVICE __device__ __forceinline__

namespace ferrule::gpu {

inline constexpr int kLanes = Vendor::kLanes;
static_assert(kLanes == 32 || kLanes == 64);

}  // namespace ferrule::gpu
