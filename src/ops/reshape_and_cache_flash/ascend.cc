// Every layout is the vendor's ScatterPaKvCache, the one scatter that skips a negative index.
#include "ops/reshape_and_cache_flash/ascend.h"

#include <aclnnop/aclnn_scatter_pa_kv_cache.h>

#include <array>
#include <optional>

#include "backends/ascend/cache_rows.h"
#include "backends/ascend/fp8.h"
#include "backends/ascend/index_flag.h"
#include "backends/ascend/kernel.h"
#include "backends/ascend/operators.h"

namespace ferrule::ascend {
namespace {

// The keys or the values.
struct Side {
  Tensor source;
  Tensor cache;
};
using Sides = std::array<std::optional<Side>, 2>;

std::optional<Side> Describe(Plan& plan, const CacheWriteParams& params, int index) {
  const CacheWriteParams::Side& side = params.sides[index];
  if (side.heads * side.dim == 0) return std::nullopt;
  Tensor source = Argument(index == 0 ? "key" : "value", side.source, params.dtype,
                           {params.tokens, side.heads, side.dim},
                           {side.token_stride, side.source_head_stride, side.source_stride});
  if (params.quantize) {
    source = EncodeFp8(plan, source, params.format, side, index == 0 ? "k_scale" : "v_scale");
  }
  return Side{source, CacheArgument(index == 0 ? "key_cache" : "value_cache", side,
                                    params.quantize ? FERRULE_U8 : params.dtype, params.blocks,
                                    params.block_size)};
}

// As [rows, 1, length] and [rows, 1, 1, length]. The operator has no wider type, but only
// moves bytes.
Side AsRows(Plan& plan, const Side& side) {
  const Tensor rows = CacheRows(side.cache);
  const int64_t length = rows.shape[1];
  const Tensor source = Dense(plan, side.source, side.source.dtype);
  const aclDataType dtype = SizeOf(source.dtype) > 2 ? ACL_FLOAT16 : source.dtype;
  return {source.Reshaped({source.elements() / length, 1, length}).Reinterpreted(dtype),
          rows.Reshaped({rows.shape[0], 1, 1, length}).Reinterpreted(dtype)};
}

void Scatter(Plan& plan, const Tensor& slots, const Side& first,
             const std::optional<Side>& second) {
  const Tensor rows = RowNumbers(plan, first.cache, slots);
  if (!first.cache.IsDense()) {
    FillWhere(plan, rows, Equals(plan, slots.Reshaped({slots.elements(), 1, 1}), -1), -1);
  }
  const Side keys = AsRows(plan, first);
  // Tensors of rank 0 stand for no values.
  const Side values =
      second ? AsRows(plan, *second) : Side{keys.source.Reshaped({}), keys.source.Reshaped({})};
  FERRULE_ACLNN(plan, ScatterPaKvCache, keys.source, keys.cache, rows.Flat(), values.source,
                values.cache, nullptr, nullptr, nullptr, /*cacheMode=*/nullptr,
                /*scatterMode=*/nullptr, nullptr, nullptr);
}

// The operator takes no more tokens than the cache has slots, though padding can make more. This
// leaves the sides with one token for each slot, and returns the slots of those.
Tensor KeepOneTokenASlot(Plan& plan, const Tensor& slots, int64_t capacity, Sides& sides) {
  const int64_t tokens = slots.elements();
  const Tensor table = Full(plan, {tokens, 1, 1, 1}, ACL_INT64, -1);
  Scatter(plan, slots, {Multiples(plan, tokens, 1), table}, std::nullopt);
  const Tensor writers = table.Reshaped({capacity});
  const Tensor chosen = Clamp(plan, writers, 0, tokens - 1);
  for (std::optional<Side>& side : sides) {
    if (side) side->source = SelectRows(plan, side->source, chosen);
  }
  Tensor each_slot = Multiples(plan, capacity, 1);
  FillWhere(plan, each_slot, Equals(plan, writers, -1), -1);
  return each_slot;
}

bool ShareRowNumbers(const Tensor& a, const Tensor& b) {
  return (a.IsDense() && b.IsDense()) || (a.shape == b.shape && a.strides == b.strides);
}

}  // namespace

void WriteCache(Plan& plan, const CacheWriteParams& params, const std::optional<Tensor>& skipped) {
  const Tensor given = Argument("slot_mapping", params.slots, params.slots_dtype, {params.tokens},
                                {params.slots_stride});
  const Tensor wide = Dense(plan, given, ACL_INT64);
  const int64_t capacity = params.blocks * params.block_size;
  const Tensor is_bad = AtLeast(plan, wide, capacity);
  RaiseIndexFlag(plan, BadIndex::kSlot, is_bad);
  if (capacity == 0) return;
  Tensor slots = Clamp(plan, wide, -1, capacity - 1);
  FillWhere(plan, slots, is_bad, -1);
  if (skipped) FillWhere(plan, slots, *skipped, -1);

  Sides sides = {Describe(plan, params, 0), Describe(plan, params, 1)};
  if (params.tokens > capacity) slots = KeepOneTokenASlot(plan, slots, capacity, sides);
  const auto& [keys, values] = sides;
  if (keys && values && ShareRowNumbers(keys->cache, values->cache)) {
    return Scatter(plan, slots, *keys, values);
  }
  if (keys) Scatter(plan, slots, *keys, std::nullopt);
  if (values) Scatter(plan, slots, *values, std::nullopt);
}

namespace {

void ReshapeAndCacheFlash(Plan& plan, const CacheWriteParams& params) {
  WriteCache(plan, params, std::nullopt);
}

const Offered<CacheWriteParams, ReshapeAndCacheFlash> kOffered;

}  // namespace
}  // namespace ferrule::ascend
