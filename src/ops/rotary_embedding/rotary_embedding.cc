#include "ops/rotary_embedding/rotary_embedding.h"

#include <algorithm>

#include "core/overlap.h"
#include "core/view.h"
#include "ops/dispatch.h"

namespace ferrule {
namespace {

RotaryParams::Heads DescribeHeads(const View& view, const View& positions,
                                  const ferrule_rotary_embedding_args& args) {
  if (!view.present) return {};
  const int last = view.rank - 1;
  const bool flat = view.rank == positions.rank + 1 && view.shape[last] % args.head_size == 0;
  const bool split = view.rank == positions.rank + 2 && view.shape[last] == args.head_size;
  if (!(flat || split) ||
      !std::ranges::equal(view.dims().first(positions.rank), positions.dims())) {
    RefuseShape(view, "positions' shape ", Listed{positions.dims()}, " followed by [heads * ",
                args.head_size, "] or [heads, ", args.head_size, "]");
  }
  const int64_t stride = view.strides[last];
  return {.data = view.data + args.rope_dim_offset * stride * SizeOf(view.dtype),
          .count = flat ? view.shape[last] / args.head_size : view.shape[last - 1],
          .head_stride = flat ? args.head_size * stride : view.strides[last - 1],
          .stride = stride};
}

void CheckRotatedPart(const View& table, const ferrule_rotary_embedding_args& args) {
  if (args.head_size <= 0) {
    Refuse(FERRULE_INVALID_ARGUMENT, "head_size is ", args.head_size, ", expected 1 or more");
  }
  RequireRank(table, 2, "[positions, width]");
  const int64_t width = table.shape[1];
  if (width % 2 != 0 || width > args.head_size) {
    RefuseShape(table, "an even width of at most head_size ", args.head_size);
  }
  if (args.rope_dim_offset < 0 || args.rope_dim_offset > args.head_size - width) {
    Refuse(FERRULE_INVALID_ARGUMENT, "rope_dim_offset is ", args.rope_dim_offset,
           ", expected 0 to ", args.head_size - width, " for head_size ", args.head_size,
           " and a table of width ", width);
  }
}

void RotaryEmbedding(const Backend& backend, const Context& context,
                     const ferrule_rotary_embedding_args& args) {
  const View positions = RequiredView("positions", args.positions);
  const View query = RequiredView("query", args.query);
  const View key = OptionalView("key", args.key);
  const View table = RequiredView("cos_sin_cache", args.cos_sin_cache);
  RequireType(positions, kIndexTypes);
  RequireType(query, kDataTypes);
  RequireSameType(key, query);
  RequireType(table, kFloatingTypes);
  if (positions.rank != 1) RequireRank(positions, 2, "[tokens] or [batch, sequence]");
  CheckRotatedPart(table, args);

  RotaryParams params;
  params.heads[RotaryParams::kQuery] = DescribeHeads(query, positions, args);
  params.heads[RotaryParams::kKey] = DescribeHeads(key, positions, args);
  RequireOwnMemory(query, {&key, &positions, &table});
  RequireOwnMemory(key, {&positions, &table});
  if (positions.elements == 0) return;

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
  params.is_neox = args.is_neox != 0;
  params.inverse = args.inverse != 0;
  backend.rotary_embedding(context, params);
}

}  // namespace
}  // namespace ferrule

ferrule_status ferrule_rotary_embedding(const ferrule_context* context,
                                        const ferrule_rotary_embedding_args* args) {
  return ferrule::Dispatch("rotary_embedding", context, args, ferrule::RotaryEmbedding);
}
