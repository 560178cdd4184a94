// Sums of integers over the threads before the calling one.
#pragma once

#include "backends/gpu/numbers.h"

namespace ferrule::gpu {

template <class T, int kLines>
struct Scan {
  using Lines = Array<T, kLines>;

  FERRULE_DEVICE static Scan OfWarp(const Lines& own) {
    Scan scan = {{}, own};
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        const T other = Vendor::ShuffleXor(scan.total[i], distance);
        if ((threadIdx.x & distance) != 0) scan.before[i] += other;
        scan.total[i] += other;
      }
    }
    return scan;
  }

  // Of `count` parts, of which the caller's is number `own`.
  template <class TotalOfPart>
  FERRULE_DEVICE static Scan OfParts(int count, int own, const TotalOfPart& total_of_part) {
    Scan scan = {};
    for (int part = 0; part < count; ++part) {
      if (part == own) scan.before = scan.total;
      scan.total += total_of_part(part);
    }
    return scan;
  }

  // Of a block's warps. `shared` gets each one's total, and is in use until the next barrier.
  FERRULE_DEVICE static Scan OfWarps(const Lines& of_warp, int threads, Lines* shared) {
    if (threadIdx.x % kLanes == 0) shared[threadIdx.x / kLanes] = of_warp;
    __syncthreads();
    return OfParts(threads / kLanes, threadIdx.x / kLanes, [&](int warp) { return shared[warp]; });
  }

  FERRULE_DEVICE static Scan OfBlock(const Lines& own, int threads, Lines* shared) {
    const Scan warp = OfWarp(own);
    Scan scan = OfWarps(warp.total, threads, shared);
    scan.before += warp.before;
    return scan;
  }

  Lines before;
  Lines total;
};

}  // namespace ferrule::gpu
