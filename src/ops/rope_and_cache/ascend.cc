#include "backends/ascend/kernels.h"
#include "ops/rope_and_cache/rope_and_cache.h"

namespace ferrule::ascend {

void RopeAndCache(Plan& plan, const RopeAndCacheParams& params) {
  RotaryEmbedding(plan, params.rotary);
  if (params.write.tokens > 0) ReshapeAndCacheFlash(plan, params.write);
}

}  // namespace ferrule::ascend
