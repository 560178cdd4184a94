#include "ops/rotary_embedding/arguments.h"

#include <algorithm>

#include "core/overlap.h"

namespace ferrule {
namespace {

RotaryParams::Heads DescribeHeads(const View& view, const View& positions,
                                  const RotaryStyle& style) {
  if (!view.present) return {};
  const int last = view.rank - 1;
  const bool flat = view.rank == positions.rank + 1 && view.shape[last] % style.head_size == 0;
  const bool split = view.rank == positions.rank + 2 && view.shape[last] == style.head_size;
  if (!(flat || split) ||
      !std::ranges::equal(view.dims().first(positions.rank), positions.dims())) {
    RefuseShape(view, "positions' shape ", Listed{positions.dims()}, " followed by [heads * ",
                style.head_size, "] or [heads, ", style.head_size, "]");
  }
  const int64_t stride = view.strides[last];
  return {.data = view.data + style.rope_dim_offset * stride * SizeOf(view.dtype),
          .count = flat ? view.shape[last] / style.head_size : view.shape[last - 1],
          .head_stride = flat ? style.head_size * stride : view.strides[last - 1],
          .stride = stride};
}

void CheckRotatedPart(const View& table, const RotaryStyle& style) {
  if (style.head_size <= 0) {
    Refuse(FERRULE_INVALID_ARGUMENT, "head_size is ", style.head_size, ", expected 1 or more");
  }
  RequireRank(table, 2, "[positions, width]");
  const int64_t width = table.shape[1];
  if (width % 2 != 0 || width > style.head_size) {
    RefuseShape(table, "an even width of at most head_size ", style.head_size);
  }
  if (style.rope_dim_offset < 0 || style.rope_dim_offset > style.head_size - width) {
    Refuse(FERRULE_INVALID_ARGUMENT, "rope_dim_offset is ", style.rope_dim_offset,
           ", expected 0 to ", style.head_size - width, " for head_size ", style.head_size,
           " and a table of width ", width);
  }
}

}  // namespace

RotaryParams DescribeRotary(const View& positions, const View& query, const View& key,
                            const View& table, const RotaryStyle& style) {
  RequireType(positions, kIndexTypes);
  RequireType(query, kDataTypes);
  RequireSameType(key, query);
  RequireType(table, kFloatingTypes);
  if (positions.rank != 1) RequireRank(positions, 2, "[tokens] or [batch, sequence]");
  CheckRotatedPart(table, style);

  RotaryParams params;
  params.heads[RotaryParams::kQuery] = DescribeHeads(query, positions, style);
  params.heads[RotaryParams::kKey] = DescribeHeads(key, positions, style);
  RequireOwnMemory(query, {&key, &positions, &table});
  RequireOwnMemory(key, {&positions, &table});

  for (int axis = positions.rank - 1; axis >= 0; --axis) {
    params.tokens.AddOuter(
        {positions.shape[axis],
         {query.strides[axis], key.present ? key.strides[axis] : 0, positions.strides[axis]}});
  }
  params.dtype = query.dtype;
  params.positions = positions.data;
  params.positions_dtype = positions.dtype;
  params.table = {.data = table.data,
                  .dtype = table.dtype,
                  .rows = table.shape[0],
                  .row_stride = table.strides[0],
                  .stride = table.strides[1]};
  params.width = table.shape[1];
  params.is_neox = style.is_neox;
  params.inverse = style.inverse;
  return params;
}

}  // namespace ferrule
