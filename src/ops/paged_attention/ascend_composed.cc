// Attention from general operators: two matrix products around a softmax. A batch's pieces are
// padded to one size, and each KV head of each piece is one matrix.
#include <aclnnop/aclnn_batch_matmul.h>
#include <aclnnop/aclnn_softmax.h>
#include <aclnnop/aclnn_tanh.h>

#include <algorithm>
#include <functional>

#include "backends/ascend/operators.h"
#include "ops/paged_attention/ascend_routes.h"

namespace ferrule::ascend {
namespace {

// The f32 that a batch may hold at one step, unless one piece of the fewest tokens needs more.
constexpr int64_t kMostElements = int64_t{1} << 24;
constexpr int64_t kFewestTokens = 16;
constexpr int64_t kMostTokens = 256;  // So that few scores lie outside a window.

struct Padded {
  void Add(const Piece& piece) {
    ++pieces;
    tokens = std::max(tokens, piece.tokens);
    keys = std::max(keys, piece.keys);
  }

  static Padded Of(Pieces all) {
    Padded size;
    for (const Piece& piece : all) size.Add(piece);
    return size;
  }

  int64_t Elements(const AttentionParams& params) const {
    const int64_t dims = params.keys.dim + params.values.dim;
    return pieces * (tokens * params.heads * (keys + dims) + keys * params.keys.heads * dims);
  }

  int64_t pieces = 0;
  int64_t tokens = 0;
  int64_t keys = 0;
};

// Scores are [pieces, KV heads, group, tokens, keys].
class Composer {
 public:
  explicit Composer(const Batch& batch)
      : batch_(batch),
        plan_(batch.plan),
        params_(batch.params),
        size_(Padded::Of(batch.pieces)),
        kv_heads_(params_.keys.heads),
        group_(params_.heads / kv_heads_) {}

  void Attend() const {
    const Batch::Gathered gathered =
        batch_.Gather(std::vector(size_.pieces, size_.keys), /*masked=*/true);
    const Tensor scores = Scores(gathered.keys);
    const Tensor weights = plan_.Empty(scores.shape, ACL_FLOAT);
    FERRULE_ACLNN(plan_, Softmax, scores, /*dim=*/4, weights);

    const Tensor rows = UnpaddedRows();
    Attended results = {
        ByToken(Times(weights, ByHead(gathered.values)), batch_.tensors.out.dtype, rows)};
    if (batch_.tensors.lse) {
      // The largest weight is exp(the largest score - LSE).
      const Tensor largest = Largest(plan_, scores, 4);
      const Tensor lse = Add(plan_, largest, Log(plan_, Largest(plan_, weights, 4)), -1);
      results.lse = ByToken(lse, ACL_FLOAT, rows).Reshaped(batch_.tensors.lse->shape);
    }
    batch_.Finish(results, gathered.spoiled);
  }

 private:
  // number(piece, query) for each padded query, shaped to broadcast with the scores.
  template <class Number>
  Tensor ForEachQuery(const Number& number) const {
    std::vector<int64_t> numbers;
    for (const Piece& piece : batch_.pieces) {
      for (int64_t query = 0; query < size_.tokens; ++query) {
        numbers.push_back(number(piece, std::min(query, piece.tokens - 1)));
      }
    }
    return plan_.Upload(numbers).Reshaped({size_.pieces, 1, 1, size_.tokens, 1});
  }

  Tensor UnpaddedRows() const {
    std::vector<int64_t> rows;
    for (int64_t i = 0; i < size_.pieces; ++i) {
      for (int64_t query = 0; query < batch_.pieces[i].tokens; ++query) {
        rows.push_back(i * size_.tokens + query);
      }
    }
    return plan_.Upload(rows);
  }

  // Gathered keys or values, as [pieces * KV heads, keys, dim].
  Tensor ByHead(const Tensor& rows) const {
    const int64_t dim = rows.shape[2];
    const Tensor split = rows.Reshaped({size_.pieces, size_.keys, kv_heads_, dim});
    return Clone(plan_, split.Permuted({0, 2, 1, 3}), ACL_FLOAT)
        .Reshaped({size_.pieces * kv_heads_, size_.keys, dim});
  }

  // From the scores' first four axes to [tokens, KV heads, group].
  Tensor ByToken(const Tensor& x, aclDataType dtype, const Tensor& rows) const {
    const Tensor padded = Clone(plan_, x.Permuted({0, 3, 1, 2, 4}), dtype);
    return SelectRows(
        plan_, padded.Reshaped({size_.pieces * size_.tokens, params_.heads, x.shape[4]}), rows);
  }

  // `x` and the result have the scores' first four axes.
  Tensor Times(const Tensor& x, const Tensor& matrices) const {
    const int64_t count = matrices.shape[0];
    const int64_t rows = group_ * size_.tokens;
    const Tensor out = plan_.Empty({count, rows, matrices.shape[2]}, ACL_FLOAT);
    FERRULE_ACLNN(plan_, BatchMatMul, x.Reshaped({count, rows, x.shape[4]}), matrices, out,
                  kKeepType);
    return out.Reshaped({size_.pieces, kv_heads_, group_, size_.tokens, matrices.shape[2]});
  }

  Tensor Queries() const {
    const int64_t first = batch_.pieces[0].first_token;
    const Tensor tokens = ForEachQuery(
        [&](const Piece& piece, int64_t query) { return piece.first_token - first + query; });
    const Tensor padded =
        SelectRows(plan_, batch_.tensors.query, tokens.Flat())
            .Reshaped({size_.pieces, size_.tokens, kv_heads_, group_, params_.keys.dim});
    return Clone(plan_, padded.Permuted({0, 2, 3, 1, 4}), ACL_FLOAT);
  }

  Tensor Scores(const Tensor& keys) const {
    const Tensor queries = Queries();
    Tensor scores = Scale(plan_, Times(queries, ByHead(keys).Permuted({0, 2, 1})), params_.scale);
    if (params_.softcap != 0) {
      const Tensor capped = plan_.Empty(scores.shape, ACL_FLOAT);
      FERRULE_ACLNN(plan_, Tanh, Scale(plan_, scores, 1 / params_.softcap), capped);
      scores = Scale(plan_, capped, params_.softcap);
    }
    const Tensor columns = Multiples(plan_, size_.keys, 1);
    if (const auto& slopes = batch_.tensors.slopes) {
      const Tensor own = ForEachQuery([](const Piece& piece, int64_t query) {
        return piece.position + query - piece.first_key;
      });
      const Tensor distances = Dense(plan_, Add(plan_, columns, own, -1), ACL_FLOAT);
      const Tensor each = Dense(plan_, *slopes, ACL_FLOAT).Reshaped({kv_heads_, group_, 1, 1});
      scores = Add(plan_, scores, Multiply(plan_, each, distances));
    }
    const auto bound = [&](int64_t Piece::Seen::* side) {
      return ForEachQuery(
          [&](const Piece& piece, int64_t query) { return piece.SeenBy(params_, query).*side; });
    };
    const Tensor before = Below(plan_, columns, bound(&Piece::Seen::first));
    const Tensor after = AtLeast(plan_, columns, bound(&Piece::Seen::end));
    FillWhere(plan_, scores, Either(plan_, before, after), -kInfinity);
    return scores;
  }

  const Batch& batch_;
  Plan& plan_;
  const AttentionParams& params_;
  Padded size_;
  int64_t kv_heads_;
  int64_t group_;
};

}  // namespace

std::vector<std::vector<Piece>> ComposedBatches(const AttentionParams& params, Pieces pieces) {
  std::vector<std::vector<Piece>> batches;
  Padded size;
  for (const Piece& whole : pieces) {
    const int64_t step =
        std::clamp(kMostElements / (params.heads * (whole.keys + 1)), kFewestTokens, kMostTokens);
    for (int64_t first = 0; first < whole.tokens; first += step) {
      const Piece piece(params, whole.sequence, whole.first_token + first,
                        std::min(step, whole.tokens - first));
      size.Add(piece);
      if (batches.empty() || size.Elements(params) > kMostElements) {
        batches.emplace_back();
        size = Padded::Of({&piece, 1});
      }
      batches.back().push_back(piece);
    }
  }
  // Largest first, so that the others fit in its scratch.
  std::ranges::sort(batches, std::greater(),
                    [&](Pieces batch) { return Padded::Of(batch).Elements(params); });
  return batches;
}

void AttendComposed(const Batch& batch) { Composer(batch).Attend(); }

}  // namespace ferrule::ascend
