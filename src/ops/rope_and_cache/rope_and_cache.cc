#include "ops/rope_and_cache/rope_and_cache.h"

#include "core/overlap.h"
#include "ops/dispatch.h"
#include "ops/reshape_and_cache_flash/arguments.h"
#include "ops/rotary_embedding/arguments.h"

namespace ferrule {
namespace {

// Takes [tokens, heads * dim] as [tokens, heads, dim].
View SplitHeads(View view, const View& cache) {
  RequireRank(cache, 4, "[blocks, block_size, heads, dim]");
  if (view.rank != 2) return view;
  const int64_t heads = cache.shape[2];
  const int64_t dim = cache.shape[3];
  if (view.shape[1] != heads * dim) {
    RefuseShape(view, "[tokens, ", heads * dim, "] or [tokens, ", heads, ", ", dim, "] to match ",
                cache.name);
  }
  const int64_t stride = view.strides[1];
  view.rank = 3;
  view.shape[1] = heads;
  view.shape[2] = dim;
  view.strides[1] = heads == 1 ? 0 : dim * stride;
  view.strides[2] = dim == 1 ? 0 : stride;
  return view;
}

void RopeAndCache(const Context& context, const ferrule_rope_and_cache_args& args) {
  const Caches caches(args);
  const View positions = RequiredView("positions", args.positions);
  const View query = RequiredView("query", args.query);
  const View key = SplitHeads(RequiredView("key", args.key), caches.keys);
  const View value = SplitHeads(RequiredView("value", args.value), caches.values);
  const View table = RequiredView("cos_sin_cache", args.cos_sin_cache);
  const View slots = RequiredView("slot_mapping", args.slot_mapping);
  RequireRank(positions, 1, "[tokens]");
  const RopeAndCacheParams params = {
      .rotary =
          DescribeRotary(positions, query, key, table, {caches.keys.shape[3], args.is_neox != 0}),
      .write = DescribeCacheWrite(key, value, caches, slots)};
  for (const View* rotated : {&query, &key}) {
    RequireOwnMemory(*rotated, {&value, &slots, &caches.k_scale, &caches.v_scale});
  }
  for (const View* cache : {&caches.keys, &caches.values})
    RequireOwnMemory(*cache, {&query, &positions, &table});
  if (positions.elements > 0) RunOnBackend(context, params);
}

}  // namespace
}  // namespace ferrule

ferrule_status ferrule_rope_and_cache(const ferrule_context* context,
                                      const ferrule_rope_and_cache_args* args) {
  return ferrule::Dispatch("rope_and_cache", context, args, ferrule::RopeAndCache);
}
