#include "ops/paged_attention/ascend_batch.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "backends/ascend/cache_rows.h"
#include "backends/ascend/fp8.h"
#include "backends/ascend/index_flag.h"
#include "backends/ascend/operators.h"

namespace ferrule::ascend {
namespace {

Tensor HeadsOf(const char* name, const AttentionParams& params, const AttentionParams::Heads& heads,
               int64_t dim) {
  return Argument(name, heads.data, params.dtype, {params.tokens, params.heads, dim},
                  {heads.token_stride, heads.head_stride, heads.stride});
}

int64_t CountPages(const Piece& piece, int64_t block_size) {
  return CeilDiv(piece.first_key + piece.keys, block_size) - piece.first_key / block_size;
}

// Where each piece's pages are in the table's memory, padded with entries that are read anyway.
std::vector<int64_t> Entries(const AttentionParams& params, Pieces pieces, int64_t width) {
  const Piece& any_that_sees = *std::ranges::max_element(pieces, {}, &Piece::keys);
  std::vector<int64_t> entries;
  for (const Piece& own : pieces) {
    const Piece& piece = own.keys > 0 ? own : any_that_sees;
    const int64_t first = piece.first_key / params.block_size;
    const int64_t pages = CountPages(piece, params.block_size);
    for (int64_t page = 0; page < width; ++page) {
      entries.push_back(piece.sequence * params.block_table.row_stride +
                        (first + std::min(page, pages - 1)) * params.block_table.stride);
    }
  }
  return entries;
}

}  // namespace

Piece::Piece(const AttentionParams& params, int64_t index, int64_t start, int64_t count)
    : sequence(index),
      length(params.lengths.At(index)),
      first_token(start),
      tokens(count),
      position(length - (params.Start(index + 1) - start)),
      first_key(params.FirstKey(position)),
      keys(std::max<int64_t>(params.EndKey(position + count - 1, length) - first_key, 0)) {}

Piece::Seen Piece::SeenBy(const AttentionParams& params, int64_t query) const {
  if (keys == 0) return {0, 1};
  return {params.FirstKey(position + query) - first_key,
          params.EndKey(position + query, length) - first_key};
}

AttentionTensors::AttentionTensors(const AttentionParams& params)
    : query(HeadsOf("query", params, params.query, params.keys.dim)),
      out(HeadsOf("out", params, params.out, params.values.dim)),
      keys(CacheArgument("key_cache", params.keys, params.cache_dtype, params.blocks,
                         params.block_size)),
      values(CacheArgument("value_cache", params.values, params.cache_dtype, params.blocks,
                           params.block_size)),
      table(Argument("block_table", params.block_table.data, params.block_table.dtype,
                     {params.sequences, params.table_width},
                     {params.block_table.row_stride, params.block_table.stride})) {
  if (params.lse.data != nullptr) {
    lse = Argument("lse", params.lse.data, FERRULE_F32, {params.tokens, params.heads},
                   {params.lse.token_stride, params.lse.head_stride});
  }
  if (params.slopes != nullptr) {
    slopes =
        Argument("alibi_slopes", params.slopes, FERRULE_F32, {params.heads}, {params.slope_stride});
  }
}

AttentionTensors AttentionTensors::OfTokens(int64_t first, int64_t count) const {
  AttentionTensors part = *this;
  part.query = query.Sliced(0, first, count);
  part.out = out.Sliced(0, first, count);
  if (lse) part.lse = lse->Sliced(0, first, count);
  return part;
}

Batch::Batch(Plan& own_plan, const AttentionParams& own_params, AttentionTensors own_tensors,
             Pieces own_pieces)
    : plan(own_plan), params(own_params), pieces(own_pieces), tensors(std::move(own_tensors)) {
  int64_t width = 0;
  std::vector<int64_t> keys;
  for (const Piece& piece : pieces) {
    width = std::max(width, CountPages(piece, params.block_size));
    keys.push_back(piece.keys);
  }
  const Tensor entries = SelectRows(plan, tensors.table.Reshaped({tensors.table.span()}),
                                    plan.Upload(Entries(params, pieces, width)));
  const Tensor given = Dense(plan, entries, ACL_INT64).Reshaped({std::ssize(pieces), width});
  blocks_ = Clamp(plan, given, 0, params.blocks - 1);
  const Tensor is_bad = Largest(plan, Differs(plan, given, blocks_), 1).Flat();
  RaiseIndexFlag(plan, BadIndex::kBlock, is_bad);
  skipped_ = Either(plan, is_bad, Equals(plan, plan.Upload(keys), 0));
}

Tensor Batch::Slots(const std::vector<int64_t>& rows) const {
  const int64_t block_size = params.block_size;
  std::vector<int64_t> pages;
  std::vector<int64_t> offsets;
  for (int64_t i = 0; i < std::ssize(pieces); ++i) {
    const int64_t last = std::max<int64_t>(pieces[i].keys - 1, 0);
    for (int64_t row = 0; row < rows[i]; ++row) {
      const int64_t place = pieces[i].first_key % block_size + std::min(row, last);
      pages.push_back(i * blocks_.shape[1] + place / block_size);
      offsets.push_back(place % block_size);
    }
  }
  const Tensor blocks = SelectRows(plan, blocks_.Flat(), plan.Upload(pages));
  return Add(plan, plan.Upload(offsets), blocks, block_size);
}

// Counts the bad values down the rows. A query sees one if its first row or the count says so.
Tensor Batch::ClearSpoiled(const Tensor& values, const std::vector<int64_t>& rows) const {
  std::vector<int64_t> firsts;
  std::vector<int64_t> lasts;
  for (int64_t i = 0, start = 0; i < std::ssize(pieces); start += rows[i++]) {
    for (int64_t query = 0; query < pieces[i].tokens; ++query) {
      const Piece::Seen seen = pieces[i].SeenBy(params, query);
      firsts.push_back(start + seen.first);
      lasts.push_back(start + seen.end - 1);
    }
  }
  const Tensor is_bad = NotFinite(plan, values);
  FillWhere(plan, values, is_bad, 0);
  const Tensor counts = RunningSums(plan, Dense(plan, is_bad, ACL_INT32), 0);
  const Tensor first = plan.Upload(firsts);
  const Tensor before = SelectRows(plan, counts, first);
  const Tensor grew = Differs(plan, before, SelectRows(plan, counts, plan.Upload(lasts)));
  return Either(plan, grew, SelectRows(plan, is_bad, first))
      .Reshaped({std::ssize(firsts), params.values.heads, 1, params.values.dim});
}

Batch::Gathered Batch::Gather(const std::vector<int64_t>& rows, bool masked) const {
  const Tensor slots = Slots(rows);
  const auto read = [&](const Tensor& cache, const PagedCache& side, const char* scale_name) {
    Tensor stored = SelectRows(plan, CacheRows(cache), RowNumbers(plan, cache, slots).Flat())
                        .Reshaped({slots.elements(), side.heads, side.dim});
    if (params.cache_dtype == params.dtype) return stored;
    const Fp8Format& format = params.cache_dtype == FERRULE_FP8_E5M2 ? kE5M2 : kE4M3;
    return DecodeFp8(plan, stored, format, side, scale_name);
  };
  Gathered gathered = {read(tensors.keys, params.keys, "k_scale"),
                       read(tensors.values, params.values, "v_scale")};
  if (masked) gathered.spoiled = ClearSpoiled(gathered.values, rows);
  return gathered;
}

void Batch::Finish(const Attended& results, const std::optional<Tensor>& spoiled) const {
  std::vector<int64_t> owners;
  for (int64_t i = 0; i < std::ssize(pieces); ++i) owners.insert(owners.end(), pieces[i].tokens, i);
  const int64_t tokens = std::ssize(owners);
  const Tensor skipped = SelectRows(plan, skipped_, plan.Upload(owners));
  const int64_t kv_heads = params.values.heads;
  const Tensor out =
      results.out.Reshaped({tokens, kv_heads, params.heads / kv_heads, params.values.dim});
  if (spoiled) FillWhere(plan, out, *spoiled, std::numeric_limits<float>::quiet_NaN());
  FillWhere(plan, out, skipped.Reshaped({tokens, 1, 1, 1}), 0);
  Deliver(plan, tensors.out, out);
  if (results.lse && tensors.lse) {
    FillWhere(plan, *results.lse, skipped.Reshaped({tokens, 1}), -kInfinity);
    Deliver(plan, *tensors.lse, *results.lse);
  }
}

}  // namespace ferrule::ascend
