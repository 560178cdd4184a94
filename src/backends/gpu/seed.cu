#include "backends/gpu/seed.h"

namespace ferrule::gpu {
namespace {

__device__ unsigned long long seeds_drawn = 0;

struct DrawSeed : KernelDefaults {
  uint64_t from_host;
  int64_t* seed;

  __device__ void operator()(int64_t /*block*/, Shared& /*shared*/) const {
    if (threadIdx.x == 0) *seed = static_cast<int64_t>(from_host + atomicAdd(&seeds_drawn, 1ULL));
  }
};

}  // namespace

ReplaySafeSeed::ReplaySafeSeed(const Context& context, bool fresh, uint64_t from_host)
    : seed_(context, fresh ? sizeof(int64_t) : 0) {
  if (fresh) Launch(context, {1, kLanes}, DrawSeed{{}, from_host, address()});
}

}  // namespace ferrule::gpu
