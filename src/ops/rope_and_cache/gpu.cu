// The first blocks rotate, and write each key to the cache from their registers. The others write
// what does not turn: the values, and the rest of each key.
#include "backends/gpu/kernel.h"
#include "ops/reshape_and_cache_flash/gpu_writer.h"
#include "ops/rope_and_cache/rope_and_cache.h"
#include "ops/rotary_embedding/gpu_rotator.h"

namespace ferrule::gpu {
namespace {

CacheWriteParams WithoutTurnedPart(const RopeAndCacheParams& params) {
  CacheWriteParams rest = params.write;
  CacheWriteParams::Side& keys = rest.sides[0];
  const int64_t width = params.rotary.width;
  const int64_t size = SizeOf(rest.dtype);
  keys.dim -= width;
  if (keys.dim == 0) return rest;
  keys.source += width * keys.source_stride * size;
  keys.cache += width * keys.cache_stride * (rest.quantize ? 1 : size);
  return rest;
}

template <class T, bool kNeox, class Stored>
class RopeAndCacheKernel : public KernelDefaults {
 public:
  RopeAndCacheKernel(const Context& context, const RopeAndCacheParams& params)
      : rotary_(context, params.rotary),
        rest_(context, WithoutTurnedPart(params)),
        keys_(params.write.sides[0]),
        rotary_threads_(RoundUp<int64_t>(rotary_.threads(), kMostThreads)) {}

  int64_t threads() const { return rotary_threads_ + rest_.threads(); }

  __device__ void operator()(int64_t block, Shared& /*shared*/) const {
    const int64_t thread = ThreadInGrid(block);
    if (thread >= rotary_threads_) {
      return rest_.Write(thread - rotary_threads_,
                         [&](int64_t token) { return rotary_.HasAngles(token); });
    }
    const int64_t slot = rest_.Slot(rotary_.TokenOf(thread));
    rotary_.Rotate(thread, [&](const auto& key, const HeadPart& part) {
      if (rest_.Holds(slot)) rest_.Store(key, keys_, slot, part);
    });
  }

 private:
  Rotary<T, kNeox> rotary_;
  CacheWrite<T, Stored> rest_;
  PagedCache keys_;
  int64_t rotary_threads_;
};

template <class T, class Stored>
void Run(const Context& context, const RopeAndCacheParams& params) {
  if (params.rotary.is_neox)
    return LaunchThreads(context, RopeAndCacheKernel<T, true, Stored>(context, params));
  LaunchThreads(context, RopeAndCacheKernel<T, false, Stored>(context, params));
}

void RopeAndCache(const Context& context, const RopeAndCacheParams& params) {
  WithDataType(params.rotary.dtype, [&](auto type) {
    using T = decltype(type);
    (params.write.quantize ? Run<T, uint8_t> : Run<T, T>)(context, params);
  });
}

const Offered<RopeAndCacheParams, RopeAndCache> kOffered;

}  // namespace
}  // namespace ferrule::gpu
