#include "ops/reshape_and_cache_flash/ascend.h"

#include "backends/ascend/kernel.h"
#include "ops/rope_and_cache/rope_and_cache.h"
#include "ops/rotary_embedding/ascend.h"

namespace ferrule::ascend {
namespace {

void RopeAndCache(Plan& plan, const RopeAndCacheParams& params) {
  const Tensor skipped = Rotate(plan, params.rotary);
  const int64_t tokens = params.write.tokens;
  if (tokens > 0) WriteCache(plan, params.write, skipped.Sliced(0, 0, tokens));
}

const Offered<RopeAndCacheParams, RopeAndCache> kOffered;

}  // namespace
}  // namespace ferrule::ascend
