// The two routes through the vendor's FusedInferAttentionScore. Only decoding reads the pages in
// place: with a mask, the operator would multiply what is hidden by 0, and so let NaN through.
#include <aclnnop/aclnn_fused_infer_attention_score_v3.h>

#include <algorithm>
#include <iterator>
#include <limits>
#include <numeric>
#include <optional>

#include "backends/ascend/operators.h"
#include "ops/paged_attention/ascend_routes.h"

namespace ferrule::ascend {
namespace {

// The vendor's limits.
constexpr int64_t kMostHeads = 256;
constexpr int64_t kMostInAGroup = 64;
constexpr int64_t kMultiple = 16;  // Of a head's size, and of a block's.
constexpr int64_t kMostInABlock = 512;
constexpr int64_t kMostInASlot = 65535;
constexpr int64_t kMostDecoding = 65536;
constexpr int64_t kMostPacked = 4096;
constexpr int64_t kMostPackedRows = int64_t{1} << 20;
constexpr int64_t kMaskSide = 2048;

// Its sparseMode. The two with a mask align the last query with the last key.
enum class Sparsity : uint8_t { kNone = 0, kCausal = 3, kBand = 4 };

struct FusedCall {
  char* layout;
  Tensor query;
  Tensor keys;
  Tensor values;
  Shape query_ends;
  Shape key_lengths;
  std::optional<Tensor> table = {};
  Sparsity sparsity = Sparsity::kNone;
};

// The operator rounds the weights to the data's type, which only bf16's accuracy allows.
bool CanFuse(const AttentionParams& params) {
  return params.cache_dtype == FERRULE_BF16 && params.softcap == 0 && params.slopes == nullptr &&
         params.scale > 0 && params.keys.dim == params.values.dim &&
         params.keys.dim % kMultiple == 0 && params.heads <= kMostHeads &&
         params.heads / params.keys.heads <= kMostInAGroup;
}

// A cache in the operator's shape: NHD if it can be, and otherwise HND. It takes only a dense one.
Tensor AsPages(const Tensor& cache) {
  const int64_t slot = cache.shape[2] * cache.shape[3];
  if (!cache.IsDense() || slot > kMostInASlot) return cache.Permuted({0, 2, 1, 3});
  return cache.Reshaped({cache.shape[0], cache.shape[1], slot});
}

// A piece that sees nothing still needs as many keys as queries.
int64_t PackedRows(const Piece& piece) { return piece.keys > 0 ? piece.keys : piece.tokens; }

// Whether the window hides from one of its queries a key that another sees.
bool IsBanded(const AttentionParams& params, const Piece& piece) {
  return piece.SeenBy(params, piece.tokens - 1).first > 0;
}

Attended Launch(const Batch& batch, const FusedCall& call) {
  Plan& plan = batch.plan;
  const AttentionParams& params = batch.params;
  const AttentionTensors& tensors = batch.tensors;
  Attended results = {Staging(plan, tensors.out, tensors.out.dtype, call.query)};
  std::optional<Tensor> lse;
  if (tensors.lse) {
    results.lse = Staging(plan, *tensors.lse, ACL_FLOAT, call.query);
    Shape shape = call.query.shape;
    shape.back() = 1;
    lse = results.lse->Reshaped(shape);
  }
  std::optional<Tensor> mask;
  if (call.sparsity != Sparsity::kNone) mask = UpperTriangle(plan, kMaskSide, kMaskSide, 1);
  constexpr int64_t kAll = std::numeric_limits<int32_t>::max();
  const bool banded = call.sparsity == Sparsity::kBand;
  constexpr std::nullptr_t kNo = nullptr;
  FERRULE_ACLNN(plan, FusedInferAttentionScoreV3, call.query, ListOfOne{call.keys},
                ListOfOne{call.values}, /*pseShift=*/kNo, mask, call.query_ends, call.key_lengths,
                /*quantisation:*/ kNo, kNo, kNo, kNo, kNo, kNo, kNo, call.table,
                /*left padding:*/ kNo, kNo, /*quantisation:*/ kNo, kNo, kNo, kNo,
                /*shared prefix:*/ kNo, kNo, kNo, /*rope:*/ kNo, kNo, kNo, params.heads,
                params.scale, /*preTokens=*/banded ? params.window - 1 : kAll,
                /*nextTokens=*/banded ? 0 : kAll, call.layout, params.keys.heads,
                static_cast<int64_t>(call.sparsity), /*innerPrecise=*/0,
                call.table ? params.block_size : 0, /*antiquantMode=*/0, lse.has_value(),
                /*keyAntiquantMode=*/0, /*valueAntiquantMode=*/0,
                results.out.Reshaped(call.query.shape), lse);
  return results;
}

}  // namespace

Pieces InPlacePieces(const AttentionParams& params, const AttentionTensors& tensors,
                     Pieces pieces) {
  const int64_t block_size = params.block_size;
  if (!CanFuse(params) || block_size == 0 || block_size % kMultiple != 0 ||
      block_size > kMostInABlock || tensors.keys.strides != tensors.values.strides ||
      !AsPages(tensors.keys).IsDense()) {
    return {};
  }
  // The operator wants no more pages than the cache has blocks, though sequences may share some.
  int64_t pages = 0;
  int64_t count = 0;
  for (const Piece& piece : pieces) {
    pages += CeilDiv(PackedRows(piece), block_size);
    if (piece.tokens > 1 || piece.first_key > 0 || pages > params.blocks ||
        count == kMostDecoding) {
      break;
    }
    ++count;
  }
  return pieces.first(count);
}

void AttendInPlace(const Batch& batch) {
  static char layout[] = "BNSD";
  const AttentionTensors& tensors = batch.tensors;
  const Shape& shape = tensors.query.shape;
  FusedCall call = {
      .layout = layout,
      .query =
          Dense(batch.plan, tensors.query, ACL_BF16).Reshaped({shape[0], shape[1], 1, shape[2]}),
      .keys = AsPages(tensors.keys),
      .values = AsPages(tensors.values),
      .table = Dense(batch.plan, batch.blocks(), ACL_INT32)};
  for (const Piece& piece : batch.pieces) call.key_lengths.push_back(PackedRows(piece));
  batch.Finish(Launch(batch, call), std::nullopt);
}

bool CanAttendGathered(const AttentionParams& params, Pieces pieces) {
  int64_t rows = 0;
  for (const Piece& piece : pieces) {
    rows += std::max(piece.keys, piece.tokens);
    if (!params.causal && IsBanded(params, piece)) return false;
  }
  return CanFuse(params) && std::ssize(pieces) <= kMostPacked && rows <= kMostPackedRows;
}

void AttendGathered(const Batch& batch) {
  static char layout[] = "TND";
  FusedCall call = {.layout = layout, .query = Dense(batch.plan, batch.tensors.query, ACL_BF16)};
  std::vector<int64_t> rows;
  for (const Piece& piece : batch.pieces) {
    rows.push_back(PackedRows(piece));
    call.query_ends.push_back(piece.first_token + piece.tokens - batch.pieces[0].first_token);
    if (batch.params.causal && piece.tokens > 1) {
      call.sparsity = std::max(call.sparsity,
                               IsBanded(batch.params, piece) ? Sparsity::kBand : Sparsity::kCausal);
    }
  }
  std::partial_sum(rows.begin(), rows.end(), std::back_inserter(call.key_lengths));
  const Batch::Gathered gathered = batch.Gather(rows, call.sparsity != Sparsity::kNone);
  call.keys = gathered.keys;
  call.values = gathered.values;
  batch.Finish(Launch(batch, call), gathered.spoiled);
}

}  // namespace ferrule::ascend
