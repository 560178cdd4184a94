#include "ops/reshape_and_cache_flash/arguments.h"

#include <algorithm>
#include <string_view>

#include "core/overlap.h"

namespace ferrule {
namespace {

PagedCache Describe(const View& cache, const View& scale, float scale_value, DType data,
                    std::optional<DType> fp8) {
  RequireRank(cache, 4, "[blocks, block_size, heads, dim]");
  if (fp8) {
    RequireType(cache, {*fp8, FERRULE_U8}, " for this kv_cache_dtype");
  } else {
    RequireType(cache, {data}, ", the type of the data, as kv_cache_dtype is 'auto'");
  }
  const int64_t heads = cache.shape[2];
  RequireType(scale, {FERRULE_F32});
  const bool one_a_head = scale.rank == 1 && scale.elements == heads;
  if (scale.present && scale.elements != 1 && !one_a_head) {
    RefuseShape(scale, "one value or [", heads, "], one a head");
  }
  return {.heads = heads,
          .dim = cache.shape[3],
          .cache = cache.data,
          .block_stride = cache.strides[0],
          .slot_stride = cache.strides[1],
          .cache_head_stride = cache.strides[2],
          .cache_stride = cache.strides[3],
          .scales = reinterpret_cast<const float*>(scale.data),
          .scale_stride = one_a_head ? scale.strides[0] : 0,
          .scale = fp8 && scale_value != 0 ? scale_value : 1};
}

void CheckSource(const View& source, const View& cache, int64_t tokens) {
  RequireRank(source, 3, "[tokens, heads, dim]");
  if (source.shape[0] < tokens) RefuseShape(source, "at least slot_mapping's ", tokens, " tokens");
  const int64_t heads = source.shape[1];
  const int64_t dim = source.shape[2];
  if (cache.rank != 4 || cache.shape[2] != heads || cache.shape[3] != dim) {
    RefuseShape(cache, "[blocks, block_size, ", heads, ", ", dim, "] to match ", source.name);
  }
}

CacheWriteParams::Side SideOf(const PagedCache& cache, const View& source) {
  return {cache, source.data, source.strides[0], source.strides[1], source.strides[2]};
}

}  // namespace

std::optional<DType> ParseCacheType(const char* name) {
  const std::string_view given = name == nullptr ? "auto" : name;
  if (given == "auto") return std::nullopt;
  if (given == "fp8" || given == "fp8_e4m3") return FERRULE_FP8_E4M3;
  if (given == "fp8_e5m2") return FERRULE_FP8_E5M2;
  Refuse(FERRULE_INVALID_ARGUMENT, "kv_cache_dtype is '", given,
         "', expected 'auto', 'fp8', 'fp8_e4m3' or 'fp8_e5m2'");
}

PagedCache Caches::DescribeKeys(DType data) const {
  return Describe(keys, k_scale, k_scale_value, data, fp8);
}

PagedCache Caches::DescribeValues(DType data) const {
  const PagedCache cache = Describe(values, v_scale, v_scale_value, data, fp8);
  if (!std::ranges::equal(values.dims().first(3), keys.dims().first(3))) {
    RefuseShape(values, "key_cache's blocks, block size and heads ", Listed{keys.dims().first(3)});
  }
  return cache;
}

CacheWriteParams DescribeCacheWrite(const View& key, const View& value, const Caches& caches,
                                    const View& slots) {
  RequireType(key, kDataTypes);
  RequireSameType(value, key);
  RequireType(slots, kIndexTypes);
  RequireRank(slots, 1, "[tokens]");
  const int64_t tokens = slots.shape[0];
  CheckSource(key, caches.keys, tokens);
  CheckSource(value, caches.values, tokens);
  const CacheWriteParams params = {.sides = {SideOf(caches.DescribeKeys(key.dtype), key),
                                             SideOf(caches.DescribeValues(key.dtype), value)},
                                   .dtype = key.dtype,
                                   .quantize = caches.fp8.has_value(),
                                   .format = caches.fp8 == FERRULE_FP8_E5M2 ? kE5M2 : kE4M3,
                                   .tokens = tokens,
                                   .slots = slots.data,
                                   .slots_dtype = slots.dtype,
                                   .slots_stride = slots.strides[0],
                                   .blocks = caches.keys.shape[0],
                                   .block_size = caches.keys.shape[1]};
  RequireOwnMemory(caches.keys,
                   {&caches.values, &key, &value, &slots, &caches.k_scale, &caches.v_scale});
  RequireOwnMemory(caches.values, {&key, &value, &slots, &caches.k_scale, &caches.v_scale});
  return params;
}

}  // namespace ferrule
