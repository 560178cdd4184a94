// Chooses a route for each of a call's queries.
#include <algorithm>
#include <vector>

#include "backends/ascend/index_flag.h"
#include "backends/ascend/kernel.h"
#include "backends/ascend/operators.h"
#include "ops/paged_attention/ascend_routes.h"
#include "ops/paged_attention/host_lengths.h"

namespace ferrule::ascend {
namespace {

// One for each sequence, after one for any of its queries that come before its first key.
std::vector<Piece> ReadPieces(const AttentionParams& params) {
  std::vector<Piece> pieces;
  for (int64_t i = 0; i < params.sequences; ++i) {
    const int64_t start = params.Start(i);
    const int64_t end = params.Start(i + 1);
    if (start == end) continue;
    const int64_t seeing = params.causal ? std::max(start, end - params.lengths.At(i)) : start;
    if (start < seeing) pieces.emplace_back(params, i, start, seeing - start);
    if (seeing < end) pieces.emplace_back(params, i, seeing, end - seeing);
  }
  return pieces;
}

void Blank(Plan& plan, const AttentionTensors& tensors) {
  Fill(plan, tensors.out, 0);
  if (tensors.lse) Fill(plan, *tensors.lse, -kInfinity);
}

void PagedAttention(Plan& plan, const AttentionParams& params) {
  CheckLengths(params);
  const AttentionTensors tensors(params);
  const auto attend = [&](void (*route)(const Batch&), Pieces pieces) {
    if (pieces.empty()) return;
    const int64_t first = pieces.front().first_token;
    const AttentionTensors own =
        tensors.OfTokens(first, pieces.back().first_token + pieces.back().tokens - first);
    if (std::ranges::max(pieces, {}, &Piece::keys).keys == 0) return Blank(plan, own);
    if (params.blocks > 0) return route(Batch(plan, params, own, pieces));
    RaiseIndexFlag(plan, BadIndex::kBlock, Full(plan, {1}, ACL_BOOL, 1));
    Blank(plan, own);
  };

  const std::vector<Piece> all = ReadPieces(params);
  const Pieces leading = InPlacePieces(params, tensors, all);
  attend(AttendInPlace, leading);
  const Pieces rest = Pieces(all).subspan(leading.size());
  if (CanAttendGathered(params, rest)) {
    attend(AttendGathered, rest);
  } else {
    for (const auto& pieces : ComposedBatches(params, rest)) attend(AttendComposed, pieces);
  }
  const int64_t end = params.Start(params.sequences);
  if (end < params.tokens) Blank(plan, tensors.OfTokens(end, params.tokens - end));
}

const Offered<AttentionParams, PagedAttention> kOffered;

}  // namespace
}  // namespace ferrule::ascend
