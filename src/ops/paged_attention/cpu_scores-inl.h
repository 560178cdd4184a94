// From scaled dot products to the scores that softmax takes.
#if defined(FERRULE_ATTENTION_CPU_SCORES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_ATTENTION_CPU_SCORES_INL_H_
#undef FERRULE_ATTENTION_CPU_SCORES_INL_H_
#else
#define FERRULE_ATTENTION_CPU_SCORES_INL_H_
#endif

#include <hwy/contrib/math/math-inl.h>

#include <limits>

#include "backends/cpu/rows-inl.h"
#include "ops/paged_attention/cpu_plan.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

using Distances = hn::RebindToSigned<Floats>;

inline constexpr float kHidden = -std::numeric_limits<float>::infinity();

class Scoring {
 public:
  explicit Scoring(const AttentionParams& params) : params_(params) {}

  // Whether Adjust would change any score of these keys, for queries at these positions.
  bool Changes(Interval keys, int64_t first_position, int64_t last_position) const {
    return params_.softcap != 0 || params_.slopes != nullptr ||
           keys.begin < params_.FirstKey(last_position) ||
           (params_.causal && keys.end > first_position + 1);
  }

  float SlopeOf(const Sequence& sequence, int64_t kv_head, int64_t row) const {
    if (params_.slopes == nullptr) return 0;
    return params_.slopes[(kv_head * sequence.group + row % sequence.group) * params_.slope_stride];
  }

  // A distance is the key's position less the query's.
  HWY_INLINE FloatVector Adjust(FloatVector scores, hn::Vec<Distances> distances,
                                FloatVector slopes) const {
    const Floats d;
    const Distances integers;
    if (params_.softcap != 0) scores = Cap(scores);
    scores = hn::MulAdd(slopes, hn::ConvertTo(d, distances), scores);
    const auto farthest =
        hn::Set(integers, params_.causal ? 0 : std::numeric_limits<int32_t>::max());
    const auto seen =
        hn::AndNot(hn::Gt(distances, farthest),
                   hn::Gt(distances, hn::Set(integers, static_cast<int32_t>(-params_.window))));
    return hn::IfThenElse(hn::RebindMask(d, seen), scores, hn::Set(d, kHidden));
  }

  // What to subtract before the exponential, given the largest scores. Hidden ones then give 0.
  static HWY_INLINE FloatVector Base(FloatVector largest) {
    return hn::IfThenZeroElse(hn::Eq(largest, hn::Set(Floats(), kHidden)), largest);
  }

 private:
  HWY_INLINE FloatVector Cap(FloatVector scores) const {
    const auto cap = hn::Set(Floats(), params_.softcap);
    return hn::IfThenElse(hn::IsNaN(scores), scores,
                          hn::Mul(cap, hn::Tanh(Floats(), hn::Div(scores, cap))));
  }

  const AttentionParams& params_;
};

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
