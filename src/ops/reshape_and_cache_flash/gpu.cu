#include "backends/gpu/kernel.h"
#include "ops/reshape_and_cache_flash/gpu_writer.h"

namespace ferrule::gpu {
namespace {

template <class T, class Stored = T>
void Run(const Context& context, const CacheWriteParams& params) {
  LaunchThreads(context, CacheWrite<T, Stored>(context, params));
}

void ReshapeAndCacheFlash(const Context& context, const CacheWriteParams& params) {
  if (params.quantize) {
    WithDataType(params.dtype, [&](auto type) { Run<decltype(type), uint8_t>(context, params); });
  } else {
    (SizeOf(params.dtype) == 2 ? Run<uint16_t> : Run<uint32_t>)(context, params);
  }
}

const Offered<CacheWriteParams, ReshapeAndCacheFlash> kOffered;

}  // namespace
}  // namespace ferrule::gpu
