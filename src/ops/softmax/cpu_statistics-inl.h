// What softmax knows of a row before and after it exponentiates: maxima, then factors.
#if defined(FERRULE_SOFTMAX_CPU_STATISTICS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_SOFTMAX_CPU_STATISTICS_INL_H_
#undef FERRULE_SOFTMAX_CPU_STATISTICS_INL_H_
#else
#define FERRULE_SOFTMAX_CPU_STATISTICS_INL_H_
#endif

#include <hwy/contrib/math/math-inl.h>

#include <algorithm>
#include <limits>

#include "backends/cpu/exp-inl.h"
#include "backends/cpu/reduce-inl.h"
#include "ops/softmax/cpu_plan.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// One value for each row of a tile, or for each segment and row of a block.
template <class Lane>
struct Statistics {
  // Never below the lowest finite value, so a row of -inf has exponentials of 0 rather than NaN.
  Lane* maxima;
  Lane* sums;
  Lane* factors;  // What turns exponentials into probabilities, or is added to exponents.

  Statistics operator+(int64_t offset) const {
    return {maxima + offset, sums + offset, factors + offset};
  }
};

// The lane-wise maximum of spans of two vectors. A NaN may hide other values, but it makes its
// row's sum NaN anyway.
template <class D, class T, bool kAsIntegers = sizeof(T) == 2>
class SpanMaximum {
 public:
  explicit SpanMaximum(const T* span)
      : low_(LoadWide(D(), span)), high_(LoadWide(D(), span + kLanes<D>)) {}

  HWY_INLINE void Add(const T* span) {
    low_ = hn::Max(low_, LoadWide(D(), span));
    high_ = hn::Max(high_, LoadWide(D(), span + kLanes<D>));
  }

  HWY_INLINE VectorPair<D> Get() const { return {low_, high_}; }

 private:
  hn::Vec<D> low_;
  hn::Vec<D> high_;
};

// 16-bit floats need no widening: as integers, positive ones keep their order and negative ones
// reverse it.
template <class D, class T>
class SpanMaximum<D, T, true> {
 public:
  explicit SpanMaximum(const T* span) : most_(Bits(span)), least_(most_) {}

  HWY_INLINE void Add(const T* span) {
    most_ = hn::Max(most_, Bits(span));
    least_ = hn::Min(least_, Bits(span));
  }

  HWY_INLINE VectorPair<D> Get() const {
    const hn::Rebind<T, D> half;
    const auto best = hn::BitCast(Floats(), hn::IfNegativeThenElse(most_, least_, most_));
    return {Widen(D(), hn::LowerHalf(half, best)), Widen(D(), hn::UpperHalf(half, best))};
  }

 private:
  using Floats = hn::Repartition<T, D>;
  using Integers = hn::RebindToSigned<Floats>;

  static HWY_INLINE hn::Vec<Integers> Bits(const T* span) {
    return hn::BitCast(Integers(), hn::LoadU(Floats(), span));
  }

  hn::Vec<Integers> most_;
  hn::Vec<Integers> least_;
};

// Leaves a vector for each line in `partials`.
template <class T, class Lane>
HWY_NOINLINE void FindMaximaAlong(const Matrix& tile, const TileShape shape, Lane* partials) {
  const hn::ScalableTag<Lane> d;
  constexpr int64_t kSpan = 2 * kLanes<decltype(d)>;
  const auto lowest = hn::Set(d, std::numeric_limits<Lane>::lowest());
  const int64_t width = shape.width;
  const T* first = tile.Row<const T>(0);
  const int64_t step = tile.row_stride;
  for (int64_t line = 0; line < shape.lines; ++line) {
    const T* values = first + line * step;
    auto largest = lowest;
    if (width >= kSpan) {
      SpanMaximum<decltype(d), T> spans(values + width - kSpan);
      HWY_UNROLL(2)
      for (int64_t i = 0; i + kSpan < width; i += kSpan) spans.Add(values + i);
      largest = hn::Max(lowest, hn::Max(spans.Get().low, spans.Get().high));
    } else {
      ReadRow(d, values, width, lowest,
              [&](int64_t, auto v) FERRULE_INLINE { largest = hn::Max(largest, v); });
    }
    hn::Store(largest, d, partials + line * kLanes<decltype(d)>);
  }
}

// Also clears the sums, which the exponentials are then added to.
template <class T, class Lane>
HWY_NOINLINE void FindMaximaAcross(const Matrix tile, const TileShape shape,
                                   const Statistics<Lane> found) {
  const hn::ScalableTag<Lane> d;
  constexpr int64_t kN = kLanes<decltype(d)>;
  const auto lowest = hn::Set(d, std::numeric_limits<Lane>::lowest());
  const auto put = [&](int64_t i, auto largest) FERRULE_INLINE {
    hn::StoreU(hn::Max(lowest, largest), d, found.maxima + i);
    hn::StoreU(hn::Zero(d), d, found.sums + i);
  };
  if (shape.width >= 2 * kN) {
    return CoverWithSpans<2 * kN>(shape.width, [&](int64_t i) FERRULE_INLINE {
      SpanMaximum<decltype(d), T> spans(tile.Row<const T>(0) + i);
      for (int64_t line = 1; line < shape.lines; ++line) spans.Add(tile.Row<const T>(line) + i);
      put(i, spans.Get().low);
      put(i + kN, spans.Get().high);
    });
  }
  for (int64_t line = 0; line < shape.lines; ++line) {
    ReadRow(d, tile.Row<const T>(line), shape.width, lowest, [&](int64_t i, auto v) FERRULE_INLINE {
      put(i, line == 0 ? v : hn::Max(hn::Load(d, found.maxima + i), v));
    });
  }
}

// Turns a block's maxima and sums into its factors.
template <class Lane>
HWY_NOINLINE void FindFactors(const SoftmaxPlan& plan, int64_t rows, const Statistics<Lane> block) {
  // A row of -inf sums to 0, and its exponentials are 0: times infinity they give NaN.
  const Lane if_empty = plan.params.zero_masked_rows ? 0 : std::numeric_limits<Lane>::infinity();
  const bool logarithm = plan.params.logarithm;
  const int64_t step = plan.padded_rows;
  const int64_t end = plan.segments * step;
  ForEachVector(hn::ScalableTag<Lane>(), 0, rows, [&](auto d, int64_t row) FERRULE_INLINE {
    const auto invert = [&](auto sum) FERRULE_INLINE {
      if (logarithm)
        return hn::IfThenElse(hn::Gt(sum, hn::Zero(d)), hn::Neg(hn::Log(d, sum)), hn::NaN(d));
      return hn::IfThenElse(hn::Eq(sum, hn::Zero(d)), hn::Set(d, if_empty),
                            hn::Div(hn::Set(d, 1), sum));
    };
    if (end == step)
      return hn::StoreU(invert(hn::LoadU(d, block.sums + row)), d, block.factors + row);

    auto largest = hn::LoadU(d, block.maxima + row);
    for (int64_t i = row; i < end; i += step)
      largest = hn::Max(largest, hn::LoadU(d, block.maxima + i));
    auto sum = hn::Zero(d);
    auto lost = hn::Zero(d);
    for (int64_t i = row; i < end; i += step) {
      const auto exponent = hn::Sub(hn::LoadU(d, block.maxima + i), largest);
      const auto weight = ExpOfNonPositive<ExpFor<Lane>>(d, exponent);
      hn::StoreU(logarithm ? exponent : weight, d, block.factors + i);
      AddCompensated(hn::Mul(weight, hn::LoadU(d, block.sums + i)), sum, lost);
    }
    const auto inverse = invert(hn::Add(sum, lost));
    for (int64_t i = row; i < end; i += step) {
      const auto own = hn::LoadU(d, block.factors + i);
      hn::StoreU(logarithm ? hn::Add(own, inverse) : hn::Mul(own, inverse), d, block.factors + i);
    }
  });
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
