// The arithmetic of softmax's gradient, on dense lines.
#if defined(FERRULE_SOFTMAX_BACKWARD_CPU_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_SOFTMAX_BACKWARD_CPU_ROWS_INL_H_
#undef FERRULE_SOFTMAX_BACKWARD_CPU_ROWS_INL_H_
#else
#define FERRULE_SOFTMAX_BACKWARD_CPU_ROWS_INL_H_
#endif

#include <algorithm>
#include <utility>

#include "backends/cpu/copy.h"
#include "backends/cpu/dropout-inl.h"
#include "backends/cpu/reduce-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

template <class T>
using LaneFor = std::conditional_t<std::is_same_v<T, double>, double, float>;

// How many elements further on to prefetch in each operand. All 0 means not to.
struct Ahead {
  int64_t y;
  int64_t g;
  int64_t dx;
};

// One row of y and of its gradient, with the dropout mask but not yet its scale.
template <class T, bool kDrops>
class GradientRow {
 public:
  using Lane = LaneFor<T>;
  using D = hn::ScalableTag<Lane>;
  using V = hn::Vec<D>;
  static constexpr int64_t kN = kLanes<D>;

  GradientRow(const T* y, const T* g, const int16_t* keep, int64_t count)
      : y_(y), g_(g), keep_(keep), count_(count) {}

  // Its lanes add up to sum(y * g).
  HWY_INLINE V Products() const {
    if (count_ < kN) return hn::Mul(Y<true>(0), G<true>(0));
    V total = ProductsIn(0, std::min(kTermsInOneSum, count_));
    if (count_ <= kTermsInOneSum) return total;
    V lost = hn::Zero(D());
    for (int64_t begin = kTermsInOneSum; begin < count_; begin += kTermsInOneSum) {
      AddCompensated(ProductsIn(begin, std::min(begin + kTermsInOneSum, count_)), total, lost);
    }
    return Settled(total, lost);
  }

  HWY_INLINE void Write(V dot, Lane scale, T* to, Ahead ahead) const {
    if (count_ >= 2 * kN) {
      return CoverWithSpans<2 * kN>(count_, [&](int64_t i) FERRULE_INLINE {
        Prefetch(ahead, to, i);
        const auto [y, g] = Pairs(i);
        StoreUnordered(D(), {Dx(y.low, g.low, dot, scale), Dx(y.high, g.high, dot, scale)}, to + i);
      });
    }
    if (count_ < kN) {
      const V dx = Dx<true>(0, dot, scale);
      return hn::StoreN(Narrow<T>(D(), dx), hn::Rebind<T, D>(), to, count_);
    }
    WriteRow<Range::kAny>(D(), to, 0, count_,
                          [&](int64_t i) FERRULE_INLINE { return Dx(i, dot, scale); });
  }

  // Adds dx to `sums`, which has room for whole spans, and writes it too unless `to` is null.
  HWY_INLINE void AddAndWrite(V dot, Lane scale, Lane* sums, T* to, Ahead ahead) const {
    const D d;
    ForEachSpan(d, 0, count_, [&](auto span) FERRULE_INLINE {
      Prefetch(ahead, to != nullptr ? to : y_, span.begin);
      const auto y = span.Load(y_);
      auto g = span.Load(g_);
      if (kDrops) {
        g = {ApplyKeepMask(d, g.low, keep_ + span.begin),
             ApplyKeepMask(d, g.high, keep_ + span.begin + kN)};
      }
      const VectorPair<D> dx = {Dx(y.low, g.low, dot, scale), Dx(y.high, g.high, dot, scale)};
      Lane* sum = sums + span.begin;
      hn::Store(hn::Add(hn::Load(d, sum), dx.low), d, sum);
      if (span.size() > kN) hn::Store(hn::Add(hn::Load(d, sum + kN), dx.high), d, sum + kN);
      if (to != nullptr) span.Store(dx, to);
    });
  }

 private:
  static constexpr int64_t kTermsInOneSum = 64 * kN;

  HWY_INLINE void Prefetch(Ahead ahead, const T* dx, int64_t i) const {
    const auto fetch = [&](const T* row, int64_t distance) FERRULE_INLINE {
      PrefetchBytes(reinterpret_cast<uintptr_t>(row) + (distance + i) * sizeof(T),
                    2 * kN * sizeof(T));
    };
    if (ahead.y == 0) return;
    fetch(y_, ahead.y);
    fetch(g_, ahead.g);
    fetch(dx, ahead.dx);
  }

  HWY_INLINE V ProductsIn(int64_t i, int64_t end) const {
    V sums[2] = {hn::Zero(D()), hn::Zero(D())};
    for (; i + 2 * kN <= end; i += 2 * kN) {
      const auto [y, g] = Pairs(i);
      sums[0] = hn::MulAdd(y.low, g.low, sums[0]);
      sums[1] = hn::MulAdd(y.high, g.high, sums[1]);
    }
    if (i + kN <= end) {
      sums[0] = hn::MulAdd(Y(i), G(i), sums[0]);
      i += kN;
    }
    if (i < end) sums[1] = hn::Add(sums[1], Last(i, hn::Mul(Y(end - kN), G(end - kN))));
    return hn::Add(sums[0], sums[1]);
  }

  template <bool kShort>
  HWY_INLINE V Load(const T* from) const {
    return kShort ? LoadPartial(D(), from, count_) : LoadWide(D(), from);
  }

  template <bool kShort = false>
  HWY_INLINE V Y(int64_t i) const {
    return Load<kShort>(y_ + i);
  }

  template <bool kShort = false>
  HWY_INLINE V G(int64_t i) const {
    const V g = Load<kShort>(g_ + i);
    return kDrops ? ApplyKeepMask(D(), g, keep_ + i) : g;
  }

  template <bool kShort = false>
  HWY_INLINE V Dx(int64_t i, V dot, Lane scale) const {
    return Dx(Y<kShort>(i), G<kShort>(i), dot, scale);
  }

  static HWY_INLINE V Dx(V y, V g, V dot, Lane scale) {
    const V dx = hn::Mul(y, hn::Sub(g, dot));
    return kDrops ? hn::Mul(dx, hn::Set(D(), scale)) : dx;
  }

  // Two vectors each of y and g, in the order of LoadUnordered.
  HWY_INLINE std::pair<VectorPair<D>, VectorPair<D>> Pairs(int64_t i) const {
    if constexpr (kSplitsEvenFromOdd<T>) {
      const hn::Repartition<int16_t, D> bits;
      auto g = hn::LoadU(bits, reinterpret_cast<const int16_t*>(g_ + i));
      if (kDrops) g = hn::And(g, hn::LoadU(bits, keep_ + i));
      const auto packed = hn::BitCast(hn::Repartition<T, D>(), g);
      return {LoadUnordered(D(), y_ + i),
              {hn::PromoteEvenTo(D(), packed), hn::PromoteOddTo(D(), packed)}};
    } else {
      return {{Y(i), Y(i + kN)}, {G(i), G(i + kN)}};
    }
  }

  // Of the row's last vector, only the lanes from element `first` on.
  HWY_INLINE V Last(int64_t first, V v) const {
    return hn::IfThenZeroElse(hn::FirstN(D(), first + kN - count_), v);
  }

  const T* y_;
  const T* g_;
  const int16_t* keep_;
  int64_t count_;
};

// Rows of one length. Each loop over them is a function of its own, to have the registers to
// itself.
template <class T, bool kDrops>
struct GradientTile {
  using Lane = LaneFor<T>;
  using D = hn::ScalableTag<Lane>;

  // Leaves a vector for each row in `partials`.
  HWY_NOINLINE void SumProducts(Lane* partials) const {
    ForEachRow([&](int64_t row, const auto& line, T*)
                   FERRULE_INLINE { hn::Store(line.Products(), D(), partials + row * kLanes<D>); });
  }

  HWY_NOINLINE void Write(const Lane* dots, Lane scale, const Ahead ahead) const {
    ForEachRow([&](int64_t row, const auto& line, T* to)
                   FERRULE_INLINE { line.Write(hn::Set(D(), dots[row]), scale, to, ahead); });
  }

  HWY_NOINLINE void AddAndWrite(const Lane* dots, Lane scale, const Ahead ahead, Lane* sums,
                                int64_t sums_pitch) const {
    ForEachRow([&](int64_t row, const auto& line, T* to) FERRULE_INLINE {
      line.AddAndWrite(hn::Set(D(), dots[row]), scale, sums + row * sums_pitch, to, ahead);
    });
  }

  // The first `visible` elements of one row.
  GradientTile Part(int64_t row, int64_t visible) const {
    return {y.At(row, 0), g.At(row, 0), dx.At(row, 0), keep, 1, visible};
  }

  template <class Visit>
  HWY_INLINE void ForEachRow(const Visit& visit) const {
    const GradientTile own = *this;  // Which no store can alias.
    for (int64_t row = 0; row < own.rows; ++row) {
      const GradientRow<T, kDrops> line(own.y.template Row<T>(row), own.g.template Row<T>(row),
                                        own.keep.first + row * own.keep.pitch, own.length);
      visit(row, line, own.dx.template Row<T>(row));
    }
  }

  Matrix y;
  Matrix g;
  Matrix dx;  // Null, with strides of 0, if it is not wanted.
  KeepMask::Lines keep;
  int64_t rows;
  int64_t length;
};

// For an outer axis: each of `length` dense lines holds one element of `width` softmaxes.
template <class T>
HWY_NOINLINE void ColumnGradients(const Matrix& y, const Matrix& g, const Matrix& dx,
                                  int64_t length, int64_t width, LaneFor<T>* dots,
                                  LaneFor<T>* lost) {
  const hn::ScalableTag<LaneFor<T>> lanes;
  constexpr int64_t kAtOnce = 8;  // Lines that are summed in registers, and read as streams.
  std::fill_n(dots, width, 0);
  std::fill_n(lost, width, 0);
  for (int64_t first = 0; first < length; first += kAtOnce) {
    const int64_t end = std::min(first + kAtOnce, length);
    ForEachVector(lanes, 0, width, [&](auto d, int64_t i) FERRULE_INLINE {
      auto part = hn::Zero(d);
      for (int64_t line = first; line < end; ++line) {
        part = hn::MulAdd(LoadWide(d, y.Row<T>(line) + i), LoadWide(d, g.Row<T>(line) + i), part);
      }
      auto sum = hn::LoadU(d, dots + i);
      auto error = hn::LoadU(d, lost + i);
      AddCompensated(part, sum, error);
      hn::StoreU(sum, d, dots + i);
      hn::StoreU(hn::IfThenElseZero(hn::IsFinite(sum), error), d, lost + i);
    });
  }
  for (int64_t i = 0; i < width; ++i) dots[i] += lost[i];
  for (int64_t line = 0; line < length; ++line) {
    const T* y_line = y.Row<T>(line);
    const T* g_line = g.Row<T>(line);
    WriteRow<Range::kAny>(lanes, dx.Row<T>(line), 0, width, [&](int64_t i) FERRULE_INLINE {
      const auto load = [&](const T* from) FERRULE_INLINE {
        return width < kLanes<decltype(lanes)> ? LoadPartial(lanes, from, width)
                                               : LoadWide(lanes, from + i);
      };
      return hn::Mul(load(y_line), hn::Sub(load(g_line), hn::LoadU(lanes, dots + i)));
    });
  }
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
