// One pass finds the largest logit of each block of a row. Later passes skip most blocks by it.
#include <algorithm>
#include <cmath>

#include "backends/cpu/kernel.h"
#include "backends/cpu/parallel.h"
#include "core/error.h"
#include "ops/sample/sample.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/sample/cpu.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/widen-inl.h"
#include "ops/sample/cpu_select-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

using enum SampleParams::Role;
using Settings = SampleParams::Settings;

constexpr int64_t kHasNan = -1;
constexpr int64_t kNothingFinite = -2;

class RowSampler {
 public:
  struct Layout {
    explicit Layout(int64_t vocabulary)
        : blocks(CeilDiv(vocabulary, kBlockLogits)),
          maxima(scratch.Add<float>(blocks + kFloats)),
          weights(scratch.Add<uint64_t>(blocks)),
          candidates(scratch.Add<float>(vocabulary + 2 * kFloats)) {}

    int64_t blocks;
    ScratchLayout scratch;
    ScratchLayout::Array<float> maxima;
    ScratchLayout::Array<uint64_t> weights;
    ScratchLayout::Array<float> candidates;
  };

  RowSampler(const SampleParams& params, const Layout& layout, std::byte* scratch,
             const Matrix& row)
      : params_(params),
        row_(row),
        maxima_{layout.maxima.In(scratch), layout.blocks},
        weights_(layout.weights.In(scratch)),
        candidates_(layout.candidates.In(scratch)) {}

  // The token, or why there is none.
  int64_t Sample(const Settings& settings, int64_t row) {
    if (!FindMaxima()) return kHasNan;
    const float* best = std::max_element(maxima_.values, maxima_.values + maxima_.count);
    if (std::isinf(*best) && !HasFiniteLogit()) return kNothingFinite;
    if (settings.temperature == 0) {
      const int64_t block = best - maxima_.values;
      const float* logits = Load(block).values;
      return block * kBlockLogits + (std::find(logits, logits + kBlockLogits, *best) - logits);
    }
    const Weighing weighing(*best, settings.Gain());
    Cut cut;
    if (settings.top_k > 0 && settings.top_k < params_.vocabulary) cut = TopK(settings.top_k);
    if (settings.top_p < 1) cut = TopP(cut, settings, weighing);
    return Find(cut, params_.Draw(settings, row, WeighBlocks(cut, weighing)), weighing);
  }

 private:
  Logits Load(int64_t block) {
    const int64_t count = std::min(kBlockLogits, params_.vocabulary - block * kBlockLogits);
    WidenRow(row_.At(0, block * kBlockLogits), count, block_);
    std::fill(block_ + count, block_ + kBlockLogits, kLowest);
    return {block_, count};
  }

  // False if there is a NaN.
  bool FindMaxima() {
    const Floats d;
    auto has_nan = hn::MaskFalse(d);
    for (int64_t block = 0; block < maxima_.count; ++block) {
      Load(block);
      VectorPair<Floats> largest = {hn::Set(d, kLowest), hn::Set(d, kLowest)};
      for (int64_t i = 0; i < kBlockLogits; i += 2 * kFloats) {
        const auto low = hn::Load(d, block_ + i);
        const auto high = hn::Load(d, block_ + i + kFloats);
        largest = {hn::Max(largest.low, low), hn::Max(largest.high, high)};
        has_nan = hn::Or(has_nan, hn::IsEitherNaN(low, high));
      }
      maxima_.values[block] = hn::ReduceMax(d, hn::Max(largest.low, largest.high));
    }
    std::fill_n(maxima_.values + maxima_.count, kFloats, kLowest);
    return hn::AllFalse(d, has_nan);
  }

  bool HasFiniteLogit() {
    for (int64_t block = 0; block < maxima_.count; ++block) {
      if (Load(block).Count([](auto v) FERRULE_INLINE { return hn::IsFinite(v); }) > 0) return true;
    }
    return false;
  }

  // The row's logits above the cut's value, and as many as it allows of those that equal it.
  Logits Collect(Cut cut) {
    Logits kept = {candidates_, 0};
    for (int64_t block = 0; block < maxima_.count; ++block) {
      if (maxima_.values[block] < cut.value) continue;
      const Logits logits = Load(block);
      kept.Append(logits,
                  [&](auto v) FERRULE_INLINE { return hn::Gt(v, hn::Set(Floats(), cut.value)); });
    }
    std::fill_n(kept.values + kept.count, cut.ties, cut.value);
    kept.count += cut.ties;
    std::fill_n(kept.values + kept.count, kFloats, kLowest);
    return kept;
  }

  Cut TopK(int64_t k) {
    // At least k logits are as large as the k-th largest of the blocks' maxima.
    Logits maxima = {candidates_, 0};
    maxima.Append(maxima_, [](auto) FERRULE_INLINE { return hn::Not(hn::MaskFalse(Floats())); });
    const float floor = k <= maxima.count ? Select(maxima, k, Counting()).value : kLowest;
    const Logits above = Collect({floor, 0});
    return above.count >= k ? Select(above, k, Counting())
                            : Cut{floor, floor > kLowest ? k - above.count : 0};
  }

  Cut TopP(Cut top_k, const Settings& settings, const Weighing& weighing) {
    const Logits logits = Collect(top_k);
    return Select(logits, settings.ShareOf(weighing.Above(logits, kLowest)), weighing);
  }

  // Returns the total. Leaves the block of the last tie that is kept, and how many that block
  // keeps.
  uint64_t WeighBlocks(Cut cut, const Weighing& weighing) {
    const uint64_t each_tie = weighing.Of(cut.value);
    uint64_t total = 0;
    for (int64_t block = 0; block < maxima_.count; ++block) {
      weights_[block] = {};
      if (maxima_.values[block] < cut.value) continue;
      const Logits logits = Load(block);
      const int64_t ties = cut.ties > 0 ? std::min(cut.ties, logits.CountEqual(cut.value)) : 0;
      cut.ties -= ties;
      weights_[block] = weighing.Above(logits, cut.value) + ties * each_tie;
      total += weights_[block];
      if (ties > 0) last_ties_ = {block, ties};
    }
    return total;
  }

  // The token whose weight covers the point.
  int64_t Find(Cut cut, uint64_t point, const Weighing& weighing) {
    int64_t block = 0;
    for (; point >= weights_[block]; ++block) point -= weights_[block];
    int64_t ties = block < last_ties_.block ? kBlockLogits : 0;
    if (block == last_ties_.block) ties = last_ties_.count;
    const float* logits = Load(block).values;
    for (int64_t i = 0;; ++i) {
      if (logits[i] < cut.value || (logits[i] == cut.value && ties-- <= 0)) continue;
      const uint64_t weight = weighing.Of(logits[i]);
      if (point < weight) return block * kBlockLogits + i;
      point -= weight;
    }
  }

  const SampleParams& params_;
  Matrix row_;
  Logits maxima_;
  uint64_t* weights_;  // Of each block.
  float* candidates_;
  struct {
    int64_t block = -1;
    int64_t count = 0;
  } last_ties_;
  HWY_ALIGN float block_[kBlockLogits];
};

Settings SettingsOf(const SampleParams& params, const int64_t* offsets) {
  return params.SettingsAt(offsets, [](const Operand& operand, int64_t offset) HWY_ATTR {
    double value = 0;
    WithFloatingType(operand.dtype, [&]<class T>(T) HWY_ATTR {
      value = hwy::ConvertScalarTo<double>(reinterpret_cast<const T*>(operand.data)[offset]);
    });
    return value;
  });
}

void Sample(const Context& context, const SampleParams& params) {
  const auto for_each_row = [&](const auto& visit) HWY_ATTR {
    for (int64_t row = 0; row < params.rows.count; ++row) {
      int64_t offsets[kRoles];
      params.rows.Locate(row, offsets);
      visit(row, offsets);
    }
  };
  for_each_row([&](int64_t, const int64_t* offsets)
                   HWY_ATTR { CheckSettings(SettingsOf(params, offsets)); });

  const RowSampler::Layout layout(params.vocabulary);
  Team team(context, {.items = params.rows.count,
                      .item_cost = params.vocabulary + 256,
                      .worker_bytes = layout.scratch.bytes(),
                      .shared_bytes = params.rows.count * int64_t{sizeof(int64_t)}});
  auto* tokens = reinterpret_cast<int64_t*>(team.shared_scratch());
  team.Run([&](Worker& worker) HWY_ATTR {
    worker.ForEachItem([&](int64_t row) HWY_ATTR {
      int64_t offsets[kRoles];
      params.rows.Locate(row, offsets);
      RowSampler sampler(params, layout, worker.scratch(),
                         RowOf(params.operands[kLogits], offsets[kLogits]));
      tokens[row] = sampler.Sample(SettingsOf(params, offsets), row);
    });
  });
  for (int64_t row = 0; row < params.rows.count; ++row) {
    if (tokens[row] >= 0) continue;
    Refuse(FERRULE_INVALID_INDEX, "logits has ", tokens[row] == kHasNan ? "NaN" : "no finite value",
           " in row ", row, ", expected a token to choose");
  }
  for_each_row([&](int64_t row, const int64_t* offsets) HWY_ATTR {
    reinterpret_cast<int64_t*>(params.operands[kOut].data)[offsets[kOut]] = tokens[row];
  });
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_CPU_KERNEL(Sample, SampleParams)
#endif
