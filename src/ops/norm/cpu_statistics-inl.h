// What a norm needs to know of a tile's rows before it writes them.
#if defined(FERRULE_NORM_CPU_STATISTICS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_NORM_CPU_STATISTICS_INL_H_
#undef FERRULE_NORM_CPU_STATISTICS_INL_H_
#else
#define FERRULE_NORM_CPU_STATISTICS_INL_H_
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "backends/cpu/copy.h"
#include "backends/cpu/reduce-inl.h"
#include "ops/norm/cpu_moments.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

inline constexpr int64_t kMostNormRows = 64;
// A row whose mean square lies outside these is scaled first.
inline constexpr float kLeastSquare = 0x1p-44F;
inline constexpr float kMostSquare = 0x1p80F;

// Dense rows of x and, for the gradient, of g.
struct NormTile {
  Matrix x;
  Matrix g;
  Matrix out;
  const float* weight;  // Padded with zeros to whole spans.
  int64_t rows;
  int64_t length;
  float share;  // 1 / length.
};

// With v = x * scale - centre, a row's normalised x is n = v * gain + offset. With h = g * weight,
// x's gradient is (h - mean(h) - n * mean(h * n)) * gain * scale.
struct NormFactors {
  using PerRow = float[kMostNormRows];
  static constexpr Floats d = {};

  template <bool kShifted>
  HWY_INLINE FloatVector Shift(FloatVector x, int64_t row) const {
    return kShifted ? hn::MulSub(x, hn::Set(d, scale[row]), hn::Set(d, centre[row])) : x;
  }

  template <bool kShifted, bool kCentres>
  HWY_INLINE FloatVector Normalise(FloatVector x, int64_t row) const {
    const auto v = Shift<kShifted>(x, row);
    if (!kCentres) return hn::Mul(v, hn::Set(d, gain[row]));
    return hn::MulAdd(v, hn::Set(d, gain[row]), hn::Set(d, offset[row]));
  }

  // From the whole of a row. `shifted` must then be set.
  void Take(int64_t row, const Moments& whole, double eps) {
    const double variance = whole.squares / whole.count;
    const double mean_square = variance + whole.mean * whole.mean;
    const bool is_moderate =
        mean_square == 0 || (mean_square > kLeastSquare && mean_square < kMostSquare);
    scale[row] = is_moderate ? 1 : ScaleNear(std::sqrt(mean_square));
    centre[row] = static_cast<float>(whole.mean * scale[row]);
    const double true_gain = 1 / std::sqrt(variance + eps);
    gain[row] = static_cast<float>(true_gain / scale[row]);
    offset[row] = static_cast<float>((centre[row] - whole.mean * scale[row]) * gain[row]);
    mean_h[row] = static_cast<float>(whole.h / whole.count);
    mean_hn[row] = static_cast<float>(whole.products / whole.count * true_gain);
  }

  // A power of two that brings `size` near 1.
  static float ScaleNear(double size) {
    return size > 0 ? std::ldexp(1.0F, -std::clamp(std::ilogb(size), -80, 100)) : 1;
  }

  bool shifted;  // If not, every scale is 1 and every centre 0, and neither is set.
  HWY_ALIGN PerRow scale, centre, gain, offset, mean_h, mean_hn;
};

template <class T, bool kCentres, bool kBackward>
class NormStatistics : public NormFactors {
 public:
  HWY_INLINE NormStatistics(const NormParams& params, const NormTile& tile) {
    for (int64_t row = 0; row < tile.rows; ++row) SumRow<false>(tile, row);
    AddUp(tile);
    shifted = false;
    ForEachGroup(tile, [&](int64_t row, const Means& means) FERRULE_INLINE {
      const auto doubtful = hn::Or(IsExtreme(means), Cancels(means));
      shifted |= !hn::AllFalse(d, hn::And(doubtful, hn::FirstN(d, tile.rows - row)));
      Finish(row, means, Gain(params, means));
    });
    if (HWY_UNLIKELY(shifted)) MeasureCarefully(params, tile);
  }

  // For a tile that is a segment of longer rows.
  Moments MomentsOf(int64_t row, int64_t length) const {
    const auto sum = [&](Term term) -> double { return IsNeeded(term) ? sums_[term][row] : 0; };
    const auto count = static_cast<double>(length);
    const double unit = shifted ? 1 / static_cast<double>(scale[row]) : 1;
    const double residue = sum(kV) / count;
    return {.count = count,
            .mean = ((shifted ? centre[row] : 0) + residue) * unit,
            .squares = std::max(sum(kSquare) - residue * sum(kV), 0.0) * unit * unit,
            .h = sum(kH),
            .products = (sum(kHV) - residue * sum(kH)) * unit};
  }

 private:
  enum Term : uint8_t { kSquare, kV, kHV, kH, kTerms };
  using Means = std::array<FloatVector, kTerms>;

  static HWY_INLINE Means Zeros() { return {hn::Zero(d), hn::Zero(d), hn::Zero(d), hn::Zero(d)}; }

  static constexpr bool IsNeeded(int term) {
    return (kCentres || (term != kV && term != kH)) && (kBackward || term < kHV);
  }

  template <class Visit>
  static HWY_INLINE void ForEachTerm(const Visit& visit) {
    HWY_UNROLL(4)
    for (int term = 0; term < kTerms; ++term) {
      if (IsNeeded(term)) visit(term);
    }
  }

  template <bool kShifted>
  HWY_INLINE Means SumStretch(const NormTile& tile, int64_t row, int64_t begin, int64_t end) const {
    const T* x = tile.x.Row<const T>(row);
    const T* g = tile.g.Row<const T>(row);
    Means low = Zeros();
    Means high = low;
    const auto add = [&](Means& sums, FloatVector v, FloatVector grad, int64_t i) FERRULE_INLINE {
      sums[kSquare] = hn::MulAdd(v, v, sums[kSquare]);
      sums[kV] = hn::Add(sums[kV], v);
      const auto h = hn::Mul(grad, hn::Load(d, tile.weight + i));
      sums[kHV] = hn::MulAdd(h, v, sums[kHV]);
      sums[kH] = hn::Add(sums[kH], h);
    };
    ForEachSpan(d, begin, end, [&](auto span) FERRULE_INLINE {
      span.template Prefetch<T>(tile.out.Address<T>(row));
      auto v = span.Load(x);
      if (kShifted) v = span.ZeroPastEnd({Shift<true>(v.low, row), Shift<true>(v.high, row)});
      const auto grad = kBackward ? span.Load(g) : v;
      add(low, v.low, grad.low, span.begin);
      add(high, v.high, grad.high, span.begin + kFloats);
    });
    Means sums = Zeros();
    ForEachTerm([&](int term) FERRULE_INLINE { sums[term] = hn::Add(low[term], high[term]); });
    return sums;
  }

  template <bool kShifted>
  HWY_INLINE void SumRow(const NormTile& tile, int64_t row) {
    Means sums = SumStretch<kShifted>(tile, row, 0, std::min(tile.length, kStretch));
    if (tile.length > kStretch) {
      Means lost = Zeros();
      for (int64_t begin = kStretch; begin < tile.length; begin += kStretch) {
        const Means part =
            SumStretch<kShifted>(tile, row, begin, std::min(begin + kStretch, tile.length));
        ForEachTerm([&](int term)
                        FERRULE_INLINE { AddCompensated(part[term], sums[term], lost[term]); });
      }
      ForEachTerm([&](int term) FERRULE_INLINE { sums[term] = Settled(sums[term], lost[term]); });
    }
    ForEachTerm([&](int term)
                    FERRULE_INLINE { hn::Store(sums[term], d, partials_[term] + row * kFloats); });
  }

  HWY_INLINE void AddUp(const NormTile& tile) {
    ForEachTerm([&](int term) FERRULE_INLINE {
      SumLines(partials_[term], RoundUp(tile.rows, kFloats), sums_[term]);
    });
  }

  // Calls visit(row, means) with a lane for each row from `row` on.
  template <class Visit>
  HWY_INLINE void ForEachGroup(const NormTile& tile, const Visit& visit) const {
    for (int64_t row = 0; row < tile.rows; row += kFloats) {
      Means means = Zeros();
      ForEachTerm([&](int term) FERRULE_INLINE {
        means[term] = hn::Mul(hn::Load(d, sums_[term] + row), hn::Set(d, tile.share));
      });
      visit(row, means);
    }
  }

  // Whether a square or a product may have overflowed or vanished.
  static HWY_INLINE hn::Mask<Floats> IsExtreme(const Means& means) {
    const auto between = [](float least, FloatVector v, float most) FERRULE_INLINE {
      return hn::And(hn::Gt(v, hn::Set(d, least)), hn::Lt(v, hn::Set(d, most)));
    };
    const auto products_fit =
        hn::Or(between(0x1p-100F, hn::Abs(means[kHV]), 0x1p100F), hn::Eq(means[kHV], hn::Zero(d)));
    return hn::Not(hn::And(between(kLeastSquare, means[kSquare], kMostSquare), products_fit));
  }

  // Whether the mean is large beside the spread.
  static HWY_INLINE hn::Mask<Floats> Cancels(const Means& means) {
    return hn::Gt(hn::Mul(hn::Mul(means[kV], means[kV]), hn::Set(d, 3)), means[kSquare]);
  }

  static HWY_INLINE FloatVector Variance(const Means& means) {
    const auto spread = hn::NegMulAdd(means[kV], means[kV], means[kSquare]);
    return hn::IfThenZeroElse(hn::Lt(spread, hn::Zero(d)), spread);
  }

  static HWY_INLINE FloatVector Gain(const NormParams& params, const Means& means) {
    const auto eps = hn::Set(d, static_cast<float>(params.eps));
    return hn::Div(hn::Set(d, 1), hn::Sqrt(hn::Add(Variance(means), eps)));
  }

  HWY_INLINE void Finish(int64_t row, const Means& means, FloatVector gains) {
    hn::Store(gains, d, gain + row);
    if (kCentres) hn::Store(hn::Neg(hn::Mul(means[kV], gains)), d, offset + row);
    if (!kBackward) return;
    hn::Store(means[kH], d, mean_h + row);
    hn::Store(hn::Mul(hn::NegMulAdd(means[kV], means[kH], means[kHV]), gains), d, mean_hn + row);
  }

  static float ScaleFor(const NormTile& tile, int64_t row) {
    auto largest = hn::Zero(d);
    ReadRow(d, tile.x.Row<const T>(row), tile.length, hn::Zero(d),
            [&](int64_t, auto v) FERRULE_INLINE { largest = hn::Max(largest, hn::Abs(v)); });
    return ScaleNear(hn::ReduceMax(d, largest));
  }

  // Sums again each row that `picks` and for which adjust(row) changes something.
  template <class Picks, class Adjust>
  HWY_INLINE void Revisit(const NormTile& tile, const Picks& picks, const Adjust& adjust) {
    bool changed = false;
    ForEachGroup(tile, [&](int64_t first, const Means& means) FERRULE_INLINE {
      uint64_t picked =
          hn::BitsFromMask(d, hn::And(picks(means), hn::FirstN(d, tile.rows - first)));
      for (; picked != 0; picked &= picked - 1) {
        const int64_t row = first + std::countr_zero(picked);
        if (!adjust(row)) continue;
        SumShiftedRow(tile, row);
        changed = true;
      }
    });
    if (changed) AddUp(tile);
  }

  HWY_NOINLINE void SumShiftedRow(const NormTile& tile, int64_t row) { SumRow<true>(tile, row); }

  // Other rows keep their bits, so no row's result depends on its neighbours.
  HWY_NOINLINE void MeasureCarefully(const NormParams& params, const NormTile& tile) {
    std::fill_n(scale, kMostNormRows, 1);
    std::fill_n(centre, kMostNormRows, 0);
    Revisit(tile, IsExtreme,
            [&](int64_t row) HWY_ATTR { return (scale[row] = ScaleFor(tile, row)) != 1; });
    if (kCentres) {
      Revisit(tile, Cancels, [&](int64_t row) HWY_ATTR {
        centre[row] = sums_[kV][row] * tile.share;
        return true;
      });
    }
    ForEachGroup(tile, [&](int64_t first, const Means& means) FERRULE_INLINE {
      HWY_ALIGN float variances[kFloats];
      hn::Store(Variance(means), d, variances);
      hn::Store(Gain(params, means), d, gain + first);
      for (int64_t row = first; row < first + kFloats; ++row) {
        if (scale[row] == 1) continue;
        const double eps = params.eps * scale[row] * scale[row];
        gain[row] = static_cast<float>(1 / std::sqrt(variances[row - first] + eps));
      }
      Finish(first, means, hn::Load(d, gain + first));
    });
  }

  // Past this many elements, a plain sum would lose accuracy.
  static constexpr int64_t kStretch = 48 * kFloats;

  HWY_ALIGN float partials_[kTerms][kMostNormRows * kFloats];
  HWY_ALIGN PerRow sums_[kTerms];
};

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
