// Every variant is the vendor's RotaryPositionEmbedding, in f32, on a dense copy of what turns.
#include "ops/rotary_embedding/ascend.h"

#include <aclnnop/aclnn_rotary_position_embedding.h>

#include <algorithm>

#include "backends/ascend/index_flag.h"
#include "backends/ascend/kernel.h"
#include "backends/ascend/operators.h"

namespace ferrule::ascend {
namespace {

using enum RotaryParams::Role;

// The vendor's limits for one launch.
constexpr int64_t kMostHeads = 999;
constexpr int64_t kMostPairs = 447;

// A head is [2, pairs] in NeoX's style, and otherwise [pairs, 2].
Shape HeadAxes(const RotaryParams& params, int64_t between_pairs, int64_t within_a_pair) {
  return params.is_neox ? Shape{within_a_pair, between_pairs} : Shape{between_pairs, within_a_pair};
}

Shape Joined(Shape outer, const Shape& inner) {
  outer.insert(outer.end(), inner.begin(), inner.end());
  return outer;
}

// [tokens..., heads, head's two axes]
Tensor HeadsOf(const RotaryParams& params, RotaryParams::Role role) {
  const RotaryParams::Heads& heads = params.heads[role];
  const int64_t pairs = params.width / 2;
  const Shape strides = params.is_neox ? HeadAxes(params, heads.stride, pairs * heads.stride)
                                       : HeadAxes(params, 2 * heads.stride, heads.stride);
  return Argument(role == kQuery ? "query" : "key", heads.data, params.dtype, params.tokens, role,
                  Joined({heads.count}, HeadAxes(params, pairs, 2)),
                  Joined({heads.head_stride}, strides));
}

struct Angles {
  Tensor cos;  // [1, tokens, 1, width], with a value for each element of a pair.
  Tensor sin;
};

// From the tokens' rows of the table, for some of the pairs.
Angles Spread(Plan& plan, const RotaryParams& params, const Tensor& rows, int64_t first_pair) {
  const int64_t tokens = rows.shape[0];
  const int64_t all_pairs = params.width / 2;
  const int64_t pairs = std::min(kMostPairs, all_pairs - first_pair);
  Tensor halves = rows.Sliced(1, first_pair, pairs);
  halves.shape = Joined({2, tokens}, HeadAxes(params, pairs, 1));
  halves.strides = Joined({all_pairs, params.width}, {1, 1});
  const Tensor both = plan.Empty(Joined({2, tokens}, HeadAxes(params, pairs, 2)), ACL_FLOAT);
  Copy(plan, both, halves);
  const auto half = [&](int64_t i) {
    return both.Sliced(0, i, 1).Reshaped({1, tokens, 1, 2 * pairs});
  };
  return {half(0), params.inverse ? Scale(plan, half(1), -1) : half(1)};
}

void Turn(Plan& plan, const Tensor& heads, const Angles& angles, bool is_neox,
          const Tensor& skipped) {
  const int64_t tokens = skipped.elements();
  const Tensor x = Dense(plan, heads, ACL_FLOAT)
                       .Reshaped({1, tokens, heads.shape[heads.rank() - 3], angles.cos.shape[3]});
  const Tensor turned = plan.Empty(x.shape, ACL_FLOAT);
  FERRULE_ACLNN(plan, RotaryPositionEmbedding, x, angles.cos, angles.sin, /*mode=*/is_neox ? 0 : 1,
                turned);
  Deliver(plan, heads, Where(plan, skipped.Reshaped({1, tokens, 1, 1}), x, turned));
}

}  // namespace

Tensor Rotate(Plan& plan, const RotaryParams& params) {
  const int64_t tokens = params.tokens.count;
  const RotaryParams::Table& table = params.table;
  if (table.rows == 0) {
    Tensor all = Full(plan, {tokens}, ACL_BOOL, 1);
    RaiseIndexFlag(plan, BadIndex::kPosition, all);
    return all;
  }
  const Tensor given = Argument("positions", params.positions, params.positions_dtype,
                                params.tokens, kPositions, {}, {});
  const Tensor positions = Dense(plan, given, ACL_INT64).Reshaped({tokens});
  const Tensor safe = Clamp(plan, positions, 0, table.rows - 1);
  Tensor skipped = Differs(plan, positions, safe);
  RaiseIndexFlag(plan, BadIndex::kPosition, skipped);
  if (params.width == 0 || params.heads[kQuery].count + params.heads[kKey].count == 0)
    return skipped;

  const Tensor all_rows = Argument("cos_sin_cache", table.data, table.dtype,
                                   {table.rows, params.width}, {table.row_stride, table.stride});
  const Tensor rows = SelectRows(plan, all_rows, safe);

  const int64_t head_axis = params.tokens.rank;
  const int64_t pair_axis = head_axis + (params.is_neox ? 2 : 1);
  for (int64_t pair = 0; pair < params.width / 2; pair += kMostPairs) {
    const Angles angles = Spread(plan, params, rows, pair);
    for (const RotaryParams::Role role : {kQuery, kKey}) {
      for (int64_t head = 0; head < params.heads[role].count; head += kMostHeads) {
        const Tensor part = HeadsOf(params, role)
                                .Sliced(head_axis, head, kMostHeads)
                                .Sliced(pair_axis, pair, kMostPairs);
        Turn(plan, part, angles, params.is_neox, skipped);
      }
    }
  }
  return skipped;
}

namespace {

void RotaryEmbedding(Plan& plan, const RotaryParams& params) { Rotate(plan, params); }

const Offered<RotaryParams, RotaryEmbedding> kOffered;

}  // namespace
}  // namespace ferrule::ascend
