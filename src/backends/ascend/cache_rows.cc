#include "backends/ascend/cache_rows.h"

#include <numeric>
#include <utility>

#include "backends/ascend/operators.h"

namespace ferrule::ascend {
namespace {

enum Axis : uint8_t { kBlock, kSlot, kHead, kDim };

// Heads that run on are as one.
Tensor JoinHeads(Tensor cache) {
  if (cache.strides[kHead] == cache.shape[kDim] * cache.strides[kDim]) {
    cache.shape[kDim] *= std::exchange(cache.shape[kHead], 1);
    cache.strides[kHead] = 0;
  }
  return cache;
}

int64_t RowLength(const Tensor& cache) {
  int64_t length = cache.strides[kDim] == 1 ? cache.shape[kDim] : 1;
  for (const Axis axis : {kBlock, kSlot, kHead}) length = std::gcd(length, cache.strides[axis]);
  return length;
}

}  // namespace

Tensor CacheArgument(const char* name, const PagedCache& cache, DType dtype, int64_t blocks,
                     int64_t block_size) {
  return Argument(name, cache.cache, dtype, {blocks, block_size, cache.heads, cache.dim},
                  {cache.block_stride, cache.slot_stride, cache.cache_head_stride,
                   cache.dim == 1 ? 1 : cache.cache_stride});
}

Tensor CacheRows(const Tensor& cache) {
  const int64_t length = RowLength(JoinHeads(cache));
  return cache.Reshaped({cache.span() / length, length});
}

Tensor RowNumbers(Plan& plan, const Tensor& cache, const Tensor& slots) {
  if (cache.IsDense()) return slots;
  const Tensor joined = JoinHeads(cache);
  const int64_t length = RowLength(joined);
  const int64_t heads = joined.shape[kHead];
  const int64_t pieces = joined.shape[kDim] / length;
  const auto head_starts = [&] {
    return Multiples(plan, heads, joined.strides[kHead] / length).Reshaped({heads, 1});
  };
  const bool whole_heads = heads > 1 && pieces == 1;
  Tensor within = whole_heads ? head_starts() : Multiples(plan, pieces, joined.strides[kDim]);
  if (heads > 1 && !whole_heads) within = Add(plan, head_starts(), within);

  const Tensor column = slots.Reshaped({slots.elements(), 1, 1});
  const int64_t block_size = joined.shape[kSlot];
  const int64_t slot_step = joined.strides[kSlot] / length;
  const int64_t block_gap = joined.strides[kBlock] / length - block_size * slot_step;
  Tensor rows = Add(plan, within, column, slot_step);
  if (block_gap != 0) rows = Add(plan, rows, Quotient(plan, column, block_size), block_gap);
  return rows;
}

}  // namespace ferrule::ascend
