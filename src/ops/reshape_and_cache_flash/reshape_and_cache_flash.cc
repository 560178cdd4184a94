#include "ops/dispatch.h"
#include "ops/reshape_and_cache_flash/arguments.h"

namespace ferrule {
namespace {

void ReshapeAndCacheFlash(const Context& context,
                          const ferrule_reshape_and_cache_flash_args& args) {
  const Caches caches(args);
  const View key = RequiredView("key", args.key);
  const View value = RequiredView("value", args.value);
  const View slots = RequiredView("slot_mapping", args.slot_mapping);
  const CacheWriteParams params = DescribeCacheWrite(key, value, caches, slots);
  if (params.tokens > 0) RunOnBackend(context, params);
}

}  // namespace
}  // namespace ferrule

ferrule_status ferrule_reshape_and_cache_flash(const ferrule_context* context,
                                               const ferrule_reshape_and_cache_flash_args* args) {
  return ferrule::Dispatch("reshape_and_cache_flash", context, args, ferrule::ReshapeAndCacheFlash);
}
