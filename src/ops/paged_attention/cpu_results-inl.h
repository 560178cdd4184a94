// Writes finished rows, or keeps and merges the parts of those whose keys were split.
#if defined(FERRULE_ATTENTION_CPU_RESULTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_ATTENTION_CPU_RESULTS_INL_H_
#undef FERRULE_ATTENTION_CPU_RESULTS_INL_H_
#else
#define FERRULE_ATTENTION_CPU_RESULTS_INL_H_
#endif

#include <algorithm>
#include <cmath>

#include "ops/paged_attention/cpu_scores-inl.h"
#include "ops/paged_attention/cpu_tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// A row over some keys: with w = exp(score - largest), the sums of w and of w * value.
struct WeightedSum {
  const float* values;  // Padded to two vectors.
  float largest;
  float weight;
};

template <class T>
class Results {
  static_assert(AttentionParams::kMostHeadSize <= kStagedElements);

 public:
  static int64_t PartialFloats(const AttentionParams& params) {
    return RoundUp(params.values.dim, 2 * kFloats) + kCacheLine / sizeof(float);
  }

  Results(const AttentionParams& params, const AttentionTask& task, float* partials)
      : params_(params), task_(task), pitch_(PartialFloats(params)), partials_(partials) {}

  void Take(int64_t head, int64_t row, const WeightedSum& sum) {
    for (int64_t i = 0; i < params_.values.dim; i += kFloats) {
      has_nan_ |= !hn::AllFalse(Floats(), hn::And(hn::FirstN(Floats(), params_.values.dim - i),
                                                  hn::IsNaN(hn::Load(Floats(), sum.values + i))));
    }
    if (task_.parts == 1) return Write(head, row, sum);
    float* partial = Partial(task_.part, head, row);
    CopyBytes(sum.values, partial, (pitch_ - kCacheLine / sizeof(float)) * sizeof(float));
    partial[pitch_ - 2] = sum.largest;
    partial[pitch_ - 1] = sum.weight;
  }

  bool has_nan() const { return has_nan_; }

  HWY_NOINLINE void Merge() const {
    for (int64_t head = task_.heads.begin; head < task_.heads.end; ++head) {
      for (int64_t row = task_.rows.begin; row < task_.rows.end; ++row) MergeRow(head, row);
    }
  }

  HWY_NOINLINE void Write(int64_t head, int64_t row, const WeightedSum& sum) const {
    const Floats d;
    const auto gain = hn::Set(d, sum.weight == 0 ? 0 : params_.values.Scale(head) / sum.weight);
    NarrowRow<T>(HeadOf(params_.out, params_.dtype, task_.sequence, head, row), params_.values.dim,
                 [&](int64_t i)
                     FERRULE_INLINE { return hn::Mul(hn::Load(d, sum.values + i), gain); });
    if (params_.lse.data == nullptr) return;
    *HeadOf(params_.lse, FERRULE_F32, task_.sequence, head, row).template Row<float>(0) =
        sum.largest + std::log(sum.weight);
  }

 private:
  float* Partial(int64_t part, int64_t head, int64_t row) const {
    const int64_t own = (part * task_.heads.size() + head - task_.heads.begin) * task_.rows.size() +
                        row - task_.rows.begin;
    return partials_ + (task_.first_partial + own) * pitch_;
  }

  void MergeRow(int64_t head, int64_t row) const {
    const Floats d;
    HWY_ALIGN float values[AttentionParams::kMostHeadSize] = {};
    WeightedSum total = {values, kHidden, 0};
    for (int64_t part = 0; part < task_.parts; ++part)
      total.largest = std::max(total.largest, Partial(part, head, row)[pitch_ - 2]);
    for (int64_t part = 0; part < task_.parts; ++part) {
      const float* partial = Partial(part, head, row);
      const float share =
          std::exp(partial[pitch_ - 2] - (total.largest == kHidden ? 0 : total.largest));
      total.weight += share * partial[pitch_ - 1];
      for (int64_t i = 0; i < params_.values.dim; i += kFloats) {
        hn::Store(hn::MulAdd(hn::Load(d, partial + i), hn::Set(d, share), hn::Load(d, values + i)),
                  d, values + i);
      }
    }
    Write(head, row, total);
  }

  const AttentionParams& params_;
  const AttentionTask& task_;
  int64_t pitch_;
  float* partials_;
  bool has_nan_ = false;
};

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
