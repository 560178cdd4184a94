// Finds where the top-k or the top-p of some logits ends, without sorting them.
#if defined(FERRULE_SAMPLE_CPU_SELECT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_SAMPLE_CPU_SELECT_INL_H_
#undef FERRULE_SAMPLE_CPU_SELECT_INL_H_
#else
#define FERRULE_SAMPLE_CPU_SELECT_INL_H_
#endif

#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cpu/exp-inl.h"
#include "ops/sample/sample.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

inline constexpr int64_t kBlockLogits = 256;
inline constexpr float kLowest = -std::numeric_limits<float>::infinity();

// Keeps the logits above `value`, and the first `ties` that equal it.
struct Cut {
  float value = kLowest;
  int64_t ties = 0;
};

// Logits in no particular order, followed by a vector of -inf.
struct Logits {
  template <class Visit>
  HWY_INLINE void ForEach(const Visit& visit) const {
    for (int64_t i = 0; i < count; i += kFloats) visit(hn::LoadU(Floats(), values + i));
  }

  // Appends those of `from` that keeps(vector) picks. They may be these same logits, from the
  // start.
  template <class Keeps>
  HWY_INLINE void Append(const Logits from, const Keeps& keeps) {
    const Floats d;
    int64_t end = count;
    float* to = values;
    from.ForEach([&](auto v) FERRULE_INLINE {
      end += hn::CompressStore(v, hn::And(keeps(v), hn::Gt(v, hn::Set(d, kLowest))), d, to + end);
    });
    count = end;
    hn::StoreU(hn::Set(d, kLowest), d, values + count);
  }

  template <class Picks>
  HWY_INLINE int64_t Count(const Picks& picks) const {
    int64_t picked = 0;
    ForEach([&](auto v) FERRULE_INLINE { picked += hn::CountTrue(Floats(), picks(v)); });
    return picked;
  }

  int64_t CountEqual(float value) const {
    return Count([&](auto v) FERRULE_INLINE { return hn::Eq(v, hn::Set(Floats(), value)); });
  }

  float* values;
  int64_t count;
};

// The measure of top-k: every logit counts as 1.
struct Counting {
  static uint64_t Of(float /*logit*/) { return 1; }
  static uint64_t Above(const Logits& logits, float floor) {
    return logits.Count([&](auto v) FERRULE_INLINE { return hn::Gt(v, hn::Set(Floats(), floor)); });
  }
};

// The measure of top-p and of the draw.
class Weighing {
 public:
  Weighing(float largest, float gain) : largest_(largest), gain_(gain) {}

  uint64_t Of(float logit) const {
    return static_cast<uint64_t>(
        std::ldexp(hn::GetLane(Weights(hn::Set(Floats(), logit))), SampleParams::kWeightBits));
  }

  // Sums the weights' upper and lower bits apart, which for a block fit in 32-bit lanes.
  HWY_NOINLINE uint64_t Above(const Logits& logits, float floor) const {
    constexpr int kHalf = SampleParams::kWeightBits / 2;
    const Floats d;
    const hn::RebindToSigned<Floats> integers;
    const auto shift = hn::Set(d, 1 << kHalf);
    uint64_t total = 0;
    for (int64_t first = 0; first < logits.count; first += kBlockLogits) {
      auto upper = hn::Zero(integers);
      auto lower = hn::Zero(integers);
      Logits{logits.values + first, std::min(kBlockLogits, logits.count - first)}.ForEach(
          [&](auto v) FERRULE_INLINE {
            const auto scaled =
                hn::IfThenElseZero(hn::Gt(v, hn::Set(d, floor)), hn::Mul(Weights(v), shift));
            const auto whole = hn::ConvertInRangeTo(integers, scaled);
            upper = hn::Add(upper, whole);
            lower = hn::Add(
                lower, hn::ConvertInRangeTo(
                           integers, hn::Mul(hn::Sub(scaled, hn::ConvertTo(d, whole)), shift)));
          });
      total += (static_cast<uint64_t>(hn::ReduceSum(integers, upper)) << kHalf) +
               hn::ReduceSum(integers, lower);
    }
    return total;
  }

 private:
  HWY_INLINE FloatVector Weights(FloatVector v) const {
    const Floats d;
    const auto largest = hn::Set(d, largest_);
    // The largest may be infinite. The floor keeps subnormals, which are slow, out of the weights.
    const auto exponent =
        hn::IfThenZeroElse(hn::Eq(v, largest), hn::Mul(hn::Sub(v, largest), hn::Set(d, gain_)));
    return ExpOfNonPositive<ExpForF32>(d, hn::Max(exponent, hn::Set(d, -40)));
  }

  float largest_;
  float gain_;
};

// The fewest of the largest logits that measure `wanted`, from 1 to the measure of all. It is a
// quickselect, and uses the logits up.
template <class Measure>
HWY_NOINLINE Cut Select(Logits logits, uint64_t wanted, const Measure& measure) {
  const Floats d;
  for (uint64_t round = 0;; ++round) {
    const float pivot =
        logits.values[philox::Generate(0, round, logits.count).words[0] % logits.count];
    const Logits all = logits;
    logits.count = 0;
    const uint64_t above = measure.Above(all, pivot);
    if (above >= wanted) {
      logits.Append(all, [&](auto v) FERRULE_INLINE { return hn::Gt(v, hn::Set(d, pivot)); });
      continue;
    }
    wanted -= above;
    const uint64_t each = measure.Of(pivot);
    const uint64_t tied = each * all.CountEqual(pivot);
    if (tied >= wanted) return {pivot, static_cast<int64_t>(CeilDiv(wanted, each))};
    wanted -= tied;
    logits.Append(all, [&](auto v) FERRULE_INLINE { return hn::Lt(v, hn::Set(d, pivot)); });
  }
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
