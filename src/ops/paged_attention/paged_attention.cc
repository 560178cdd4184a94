#include "ops/paged_attention/paged_attention.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/overlap.h"
#include "ops/dispatch.h"
#include "ops/reshape_and_cache_flash/arguments.h"

namespace ferrule {
namespace {

using Args = ferrule_paged_attention_args;

AttentionParams::Heads HeadsOf(const View& view) {
  if (!view.present) return {};
  return {view.data, view.strides[0], view.strides[1],
          view.rank == 2 || view.shape[2] == 1 ? 1 : view.strides[2]};
}

AttentionParams::Indices IndicesOf(const View& view) {
  if (!view.present) return {nullptr, FERRULE_I64};
  return {view.data, view.dtype, view.strides[0], view.rank == 2 ? view.strides[1] : 0};
}

void CheckHeads(const View& query, const Caches& caches) {
  const int64_t heads = query.shape[1];
  const int64_t kv_heads = caches.keys.shape[2];
  if (caches.keys.shape[3] != query.shape[2] ||
      (heads > 0 && (kv_heads == 0 || heads % kv_heads != 0))) {
    RefuseShape(caches.keys, "[blocks, block_size, a divisor of ", heads, ", ", query.shape[2],
                "] to match query");
  }
  for (const View* cache : {&caches.keys, &caches.values}) {
    if (cache->shape[3] < 1 || cache->shape[3] > AttentionParams::kMostHeadSize) {
      RefuseShape(*cache, "a head size of 1 to ", AttentionParams::kMostHeadSize);
    }
  }
  if (query.shape[0] > AttentionParams::kMostTokens) RefuseShape(query, "at most 2^30 tokens");
}

void CheckSequences(const View& query, const View& table, const View& lengths, const View& starts) {
  for (const View* indices : {&table, &lengths, &starts}) RequireType(*indices, kIndexTypes);
  RequireRank(lengths, 1, "[sequences]");
  const int64_t sequences = lengths.shape[0];
  if (table.rank != 2 || table.shape[0] < sequences) {
    RefuseShape(table, "[", sequences, ", blocks], a row for each of seq_lens");
  }
  RequireShape(starts, std::array{sequences + 1}, ", one more than seq_lens");
  if (!starts.present && query.shape[0] != sequences) {
    RefuseShape(query, "one token for each of seq_lens' ", sequences,
                " sequences, as there is no cu_seqlens_q");
  }
}

void CheckScoring(const Args& args) {
  if (!std::isfinite(static_cast<float>(args.scale))) {
    Refuse(FERRULE_INVALID_ARGUMENT, "scale is ", args.scale, ", expected a finite float32");
  }
  if (args.window < 0)
    Refuse(FERRULE_INVALID_ARGUMENT, "window is ", args.window, ", expected 1 or more");
  if (args.softcap != 0 && (args.softcap < 0 || !std::isnormal(static_cast<float>(args.softcap)))) {
    Refuse(FERRULE_INVALID_ARGUMENT, "softcap is ", args.softcap,
           ", expected a finite float32 above 0");
  }
}

void PagedAttention(const Context& context, const Args& args) {
  const Caches caches(args);
  const View query = RequiredView("query", args.query);
  const View table = RequiredView("block_table", args.block_table);
  const View lengths = RequiredView("seq_lens", args.seq_lens);
  const View starts = OptionalView("cu_seqlens_q", args.cu_seqlens_q);
  const View slopes = OptionalView("alibi_slopes", args.alibi_slopes);
  const View out = RequiredView("out", args.out);
  const View lse = OptionalView("lse", args.lse);
  RequireType(query, kDataTypes);
  RequireRank(query, 3, "[tokens, heads, dim]");
  const PagedCache keys = caches.DescribeKeys(query.dtype);
  const PagedCache values = caches.DescribeValues(query.dtype);
  CheckHeads(query, caches);
  CheckSequences(query, table, lengths, starts);
  CheckScoring(args);
  RequireType(slopes, {FERRULE_F32});
  RequireShape(slopes, query.dims().subspan(1, 1), ", one for each head of query");
  RequireSameType(out, query);
  RequireShape(out, WithLastAxis(query, values.dim).dims());
  RequireType(lse, {FERRULE_F32});
  RequireShape(lse, query.dims().first(2));
  RequireOwnMemory(out, {&lse});
  for (const View* output : {&out, &lse}) {
    RequireOwnMemory(*output, {&query, &caches.keys, &caches.values, &caches.k_scale,
                               &caches.v_scale, &table, &lengths, &starts, &slopes});
  }
  if (out.elements == 0) return;

  const bool has_scale = args.scale != 0 || args.scale_is_given != 0;
  RunOnBackend(context,
               AttentionParams{
                   .query = HeadsOf(query),
                   .out = HeadsOf(out),
                   .lse = HeadsOf(lse),
                   .dtype = query.dtype,
                   .keys = keys,
                   .values = values,
                   .cache_dtype = caches.fp8.value_or(query.dtype),
                   .tokens = query.shape[0],
                   .heads = query.shape[1],
                   .sequences = lengths.shape[0],
                   .blocks = caches.keys.shape[0],
                   .block_size = caches.keys.shape[1],
                   .block_table = IndicesOf(table),
                   .table_width = table.shape[1],
                   .lengths = IndicesOf(lengths),
                   .starts = IndicesOf(starts),
                   .scale = static_cast<float>(
                       has_scale ? args.scale : 1 / std::sqrt(static_cast<double>(keys.dim))),
                   .causal = args.is_bidirectional == 0,
                   .window = args.window == 0 ? AttentionParams::kMostTokens
                                              : std::min(args.window, AttentionParams::kMostTokens),
                   .softcap = static_cast<float>(args.softcap),
                   .slopes = reinterpret_cast<const float*>(slopes.data),
                   .slope_stride = slopes.present ? slopes.strides[0] : 0});
}

}  // namespace
}  // namespace ferrule

ferrule_status ferrule_paged_attention(const ferrule_context* context,
                                       const ferrule_paged_attention_args* args) {
  return ferrule::Dispatch("paged_attention", context, args, ferrule::PagedAttention);
}
