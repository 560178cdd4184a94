// The CPU's integer weights and its draw. Top-k and top-p sort, as there is no operator to select.
#include <aclnnop/aclnn_gather.h>
#include <aclnnop/aclnn_sort.h>

#include <cmath>
#include <limits>
#include <optional>

#include "backends/ascend/index_flag.h"
#include "backends/ascend/kernel.h"
#include "backends/ascend/operators.h"
#include "ops/sample/ascend_draws.h"

namespace ferrule::ascend {
namespace {

using enum SampleParams::Role;

constexpr float kLeastGain = std::numeric_limits<float>::min();
constexpr float kMostGain = std::numeric_limits<float>::max();

// Each tensor is [rows, 1], or a single value.
class Settings {
 public:
  Settings(Plan& plan, const SampleParams& params, const Tensor& logits)
      : plan_(plan), params_(params) {
    const Tensor has_nan = Largest(plan, Differs(plan, logits, logits), 1);
    is_bad = Either(plan, has_nan, Smallest(plan, NotFinite(plan, logits), 1));
    always_greedy = (!IsTensor(kTemperature) && params.given.temperature == 0) ||
                    (!IsTensor(kTopK) && params.given.top_k == 1);
    ReadTemperature();
    ReadTopK();
    ReadTopP();
  }

  Tensor is_bad;
  bool always_greedy;
  std::optional<Tensor> is_greedy;
  Tensor gain;                      // 1 / temperature
  std::optional<Tensor> last_rank;  // top_k - 1
  std::optional<Tensor> top_p;      // A fraction.

 private:
  bool IsTensor(SampleParams::Role role) const { return params_.operands[role].data != nullptr; }
  void Reject(const Tensor& rows) { is_bad = Either(plan_, is_bad, rows); }

  void ReadTemperature() {
    if (IsTensor(kTemperature)) {
      const Tensor given = RowSettings(plan_, params_, kTemperature, "temperature", ACL_FLOAT);
      Reject(Differs(plan_, given, Clamp(plan_, given, 0.0F, kMostGain)));
      is_greedy = Equals(plan_, given, 0);
      const Tensor inverse = Divide(plan_, Full(plan_, {1}, ACL_FLOAT, 1), given);
      gain = Clamp(plan_, inverse, kLeastGain, kMostGain);
    } else if (!always_greedy) {
      gain = Full(plan_, {1}, ACL_FLOAT, params_.given.Gain());
    }
  }

  void ReadTopK() {
    const int64_t vocabulary = params_.vocabulary;
    if (IsTensor(kTopK)) {
      const Tensor given = RowSettings(plan_, params_, kTopK, "top_k", ACL_INT64);
      const Tensor k = Clamp(plan_, given, -1, vocabulary);
      Reject(Below(plan_, given, k));
      const Tensor one = Full(plan_, {1}, ACL_INT64, 1);
      last_rank = Add(plan_, k, one, -1);
      FillWhere(plan_, *last_rank, Below(plan_, k, one), vocabulary - 1);
    } else if (!always_greedy && params_.given.top_k > 0 && params_.given.top_k < vocabulary) {
      last_rank = Full(plan_, {params_.rows.count, 1}, ACL_INT64, params_.given.top_k - 1);
    }
  }

  void ReadTopP() {
    if (IsTensor(kTopP)) {
      const Tensor given = RowSettings(plan_, params_, kTopP, "top_p", ACL_FLOAT);
      const Tensor p = Clamp(plan_, given, 0.0F, 1.0F);
      Reject(Either(plan_, Equals(plan_, p, 0), Differs(plan_, given, p)));
      top_p = Dense(plan_, Scale(plan_, p, kWhole), ACL_INT64);
    } else if (!always_greedy && params_.given.top_p < 1) {
      top_p = plan_.Upload({static_cast<int64_t>(params_.given.top_p * kWhole)});
    }
  }

  Plan& plan_;
  const SampleParams& params_;
};

// From each row, the elements that the same row of `columns` names.
Tensor Pick(Plan& plan, const Tensor& x, const Tensor& columns) {
  Tensor out = plan.Empty(columns.shape, x.dtype);
  FERRULE_ACLNN(plan, Gather, x, /*dim=*/1, columns, out);
  return out;
}

Tensor LastColumn(const Tensor& x) { return x.Sliced(1, x.shape[1] - 1, 1); }

// The vendor's ArgMax does not say which of several it gives.
Tensor FirstBest(Plan& plan, const Tensor& is_best) {
  const int64_t vocabulary = is_best.shape[1];
  const Tensor last = Full(plan, {1}, ACL_INT64, vocabulary - 1);
  return Smallest(plan, Where(plan, is_best, Multiples(plan, vocabulary, 1), last), 1);
}

Tensor Weights(Plan& plan, const Tensor& gaps, const Tensor& is_best, const Tensor& gain) {
  const Tensor exponents = Multiply(plan, gaps, gain);
  FillWhere(plan, exponents, is_best, 0);  // The best may be infinite.
  // The largest vocabulary's total would not fit a signed integer.
  const int bits = SampleParams::kWeightBits - (gaps.shape[1] == SampleParams::kMostTokens ? 1 : 0);
  return Dense(plan, Scale(plan, Exp(plan, exponents), std::ldexp(1.0F, bits)), ACL_INT64);
}

// Zeroes the weights of the tokens that rank after the last one that top-k and top-p keep.
void Cut(Plan& plan, const Settings& settings, const Tensor& logits, const Tensor& weights) {
  if (!settings.last_rank && !settings.top_p) return;
  const Tensor ranked = plan.Empty(logits.shape, ACL_FLOAT);
  const Tensor order = plan.Empty(logits.shape, ACL_INT64);
  // Adding 0 turns -0 into 0, which it must tie with.
  FERRULE_ACLNN(plan, Sort, Shift(plan, logits, 0), /*stable=*/true, /*dim=*/1,
                /*descending=*/true, ranked, order);
  Tensor rank = settings.last_rank.value_or(Tensor());
  if (settings.top_p) {
    const Tensor sums = RunningSums(plan, Pick(plan, weights, order), 1);
    const Tensor total = settings.last_rank ? Pick(plan, sums, rank) : LastColumn(sums);
    rank = Sum(plan, Below(plan, sums, Share(plan, total, *settings.top_p)), {1});
  }
  const Tensor edge = Pick(plan, ranked, rank);
  const Tensor token = Pick(plan, order, rank);
  const Tensor loses_ties = Below(plan, token, Multiples(plan, logits.shape[1], 1));
  const Tensor is_less = Below(plan, logits, edge);
  FillWhere(plan, weights, Where(plan, loses_ties, AtLeast(plan, edge, logits), is_less), 0);
}

Tensor Choose(Plan& plan, const SampleParams& params, const Settings& settings, Tensor logits) {
  // A bad row becomes a harmless one, so that every index below stays in range.
  if (!settings.always_greedy) {
    logits = Where(plan, settings.is_bad, Full(plan, {1}, ACL_FLOAT, 0), logits);
  }
  const Tensor best = Largest(plan, logits, 1);
  const Tensor is_best = AtLeast(plan, logits, best);
  if (settings.always_greedy) return FirstBest(plan, is_best);

  const Tensor weights = Weights(plan, Add(plan, logits, best, -1), is_best, settings.gain);
  Cut(plan, settings, logits, weights);
  const Tensor sums = RunningSums(plan, weights, 1);
  const Tensor point = Share(plan, LastColumn(sums), Draws(plan, params));
  Tensor tokens = Sum(plan, AtLeast(plan, point, sums), {1});
  if (!settings.is_greedy) return tokens;
  return Where(plan, *settings.is_greedy, FirstBest(plan, is_best), tokens);
}

void Sample(Plan& plan, const SampleParams& params) {
  const Operand& given = params.operands[kLogits];
  const Tensor rows = Argument("logits", given.data, given.dtype, params.rows, kLogits,
                               {params.vocabulary}, {given.stride});
  const Tensor out =
      Argument("out", params.operands[kOut].data, FERRULE_I64, params.rows, kOut, {}, {});
  const Tensor logits =
      Dense(plan, rows, ACL_FLOAT).Reshaped({params.rows.count, params.vocabulary});
  const Settings settings(plan, params, logits);
  RaiseIndexFlag(plan, BadIndex::kSampledRow, settings.is_bad);
  const Tensor tokens = Choose(plan, params, settings, logits);
  FillWhere(plan, tokens, settings.is_bad, 0);
  Deliver(plan, out, tokens);
}

const Offered<SampleParams, Sample> kOffered;

}  // namespace
}  // namespace ferrule::ascend
