#include "backends/gpu/kernel.h"
#include "ops/rotary_embedding/gpu_rotator.h"

namespace ferrule::gpu {
namespace {

void RotaryEmbedding(const Context& context, const RotaryParams& params) {
  WithDataType(params.dtype, [&](auto type) {
    using T = decltype(type);
    if (params.is_neox) return LaunchThreads(context, Rotary<T, true>(context, params));
    LaunchThreads(context, Rotary<T, false>(context, params));
  });
}

const Offered<RotaryParams, RotaryEmbedding> kOffered;

}  // namespace
}  // namespace ferrule::gpu
