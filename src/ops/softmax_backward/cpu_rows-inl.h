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
#include "ops/softmax_backward/cpu_terms-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// How many elements further on to prefetch in each operand. All 0 means not to.
struct Ahead {
  int64_t y;
  int64_t g;
  int64_t dx;
};

// One row of y and of its gradient, with the dropout mask but not yet its scale.
template <class T, Variant kVariant>
class GradientRow {
 public:
  using Lane = LaneFor<T>;
  using D = hn::ScalableTag<Lane>;
  using V = hn::Vec<D>;
  using Terms = GradientTerms<T, kVariant>;
  static constexpr int64_t kN = kLanes<D>;
  static constexpr bool kDrops = kVariant == Variant::kDropout;

  GradientRow(const T* y, const T* g, const int16_t* keep, int64_t count)
      : y_(y), g_(g), keep_(keep), count_(count) {}

  int64_t count() const { return count_; }

  // Its lanes add up to the sum that dx needs. It calls meanwhile(i) at each whole span.
  template <class Meanwhile>
  HWY_INLINE V Products(const Meanwhile& meanwhile) const {
    if (count_ < kN) return Terms::Of(Y<true>(0), G<true>(0));
    V total = hn::Zero(D());
    V lost = total;
    for (int64_t begin = 0; begin < count_; begin += kTermsInOneSum) {
      const V part = ProductsIn(begin, std::min(begin + kTermsInOneSum, count_), meanwhile);
      if (count_ <= kTermsInOneSum) return part;
      AddCompensated(part, total, lost);
    }
    return Settled(total, lost);
  }

  HWY_INLINE void WriteSpan(int64_t i, V dot, Lane scale, T* to) const {
    const auto [y, g] = Pairs(i);
    StoreUnordered(D(), {Dx(y.low, g.low, dot, scale), Dx(y.high, g.high, dot, scale)}, to + i);
  }

  // From element `begin` on, and perhaps some before it again.
  HWY_INLINE void Write(int64_t begin, V dot, Lane scale, T* to, Ahead ahead) const {
    if (count_ >= 2 * kN) {
      return CoverWithSpans<2 * kN>(count_ - begin, [&](int64_t i) FERRULE_INLINE {
        Prefetch(ahead, to, begin + i);
        WriteSpan(begin + i, dot, scale, to);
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

 private:
  static constexpr int64_t kTermsInOneSum = 64 * kN;

  template <class Meanwhile>
  HWY_INLINE V ProductsIn(int64_t i, int64_t end, const Meanwhile& meanwhile) const {
    V sums[2] = {hn::Zero(D()), hn::Zero(D())};
    for (; i + 2 * kN <= end; i += 2 * kN) {
      const auto [y, g] = Pairs(i);
      sums[0] = Terms::Add(y.low, g.low, sums[0]);
      sums[1] = Terms::Add(y.high, g.high, sums[1]);
      meanwhile(i);
    }
    if (i + kN <= end) {
      sums[0] = Terms::Add(Y(i), G(i), sums[0]);
      i += kN;
    }
    if (i < end) sums[1] = hn::Add(sums[1], Last(i, Terms::Of(Y(end - kN), G(end - kN))));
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
    const V dx = Terms::Dx(y, g, dot);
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

// How much of each row of a tile a causal softmax sees.
struct Diagonal {
  int64_t queries;
  int64_t query;  // The first row's.
  int64_t step;   // To the next row's, less than `queries`.
  int64_t seen;   // By query 0.
};

// Rows of one length. Each loop over them is a function of its own, to have the registers to
// itself.
template <class T, Variant kVariant>
struct GradientTile {
  using Lane = LaneFor<T>;
  using D = hn::ScalableTag<Lane>;

  // Leaves a vector for each row in `partials`.
  HWY_NOINLINE void SumProducts(Lane* partials) const {
    ForEachRow([&](int64_t row, const auto& line, T*) FERRULE_INLINE {
      hn::Store(line.Products([](int64_t) {}), D(), partials + row * kLanes<D>);
    });
  }

  HWY_NOINLINE void Write(const Lane* dots, Lane scale, const Ahead ahead) const {
    const int64_t end = length;
    ForEachRow([&](int64_t row, const auto& line, T* to) FERRULE_INLINE {
      ZeroHidden(line, end, to);
      line.Write(0, hn::Set(D(), dots[row]), scale, to, ahead);
    });
  }

  // For long rows. Each is written while the next is summed, so memory is busy both ways at once.
  HWY_NOINLINE void SumAndWrite(const Ahead ahead) const {
    static_assert(kVariant != Variant::kDropout);
    constexpr int64_t kSpan = 2 * kLanes<D>;
    const int64_t end = length;
    GradientRow<T, kVariant> waiting(nullptr, nullptr, nullptr, 0);
    T* waiting_to = nullptr;
    auto dot = hn::Zero(D());
    const auto finish = [&](int64_t written) FERRULE_INLINE {
      ZeroHidden(waiting, end, waiting_to);
      waiting.Write(kVariant == Variant::kCausal ? std::min(written, end - kSpan) : written, dot, 1,
                    waiting_to, {});
    };
    ForEachRow([&](int64_t row, const auto& line, T* to) FERRULE_INLINE {
      const int64_t both = std::min(waiting.count(), line.count()) & -kSpan;
      const auto products = line.Products([&](int64_t i) FERRULE_INLINE {
        line.Prefetch(ahead, to, i);
        if (i < both) waiting.WriteSpan(i, dot, 1, waiting_to);
      });
      if (row > 0) finish(both);
      dot = hn::SumOfLanes(D(), products);
      waiting = line;
      waiting_to = to;
    });
    finish(0);
  }

  HWY_NOINLINE void AddAndWrite(const Lane* dots, Lane scale, const Ahead ahead, Lane* sums,
                                int64_t sums_pitch) const {
    ForEachRow([&](int64_t row, const auto& line, T* to) FERRULE_INLINE {
      line.AddAndWrite(hn::Set(D(), dots[row]), scale, sums + row * sums_pitch, to, ahead);
    });
  }

  // It may reach two vectors back, so the visible elements are written after it.
  static HWY_INLINE void ZeroHidden(const GradientRow<T, kVariant>& line, int64_t end, T* to) {
    if (kVariant != Variant::kCausal || line.count() == end) return;
    WriteRow<Range::kModerate>(D(), to, line.count(), end,
                               [](int64_t) FERRULE_INLINE { return hn::Zero(D()); });
  }

  template <class Visit>
  HWY_INLINE void ForEachRow(const Visit& visit) const {
    const GradientTile own = *this;  // Which no store can alias.
    int64_t query = own.diagonal.query;
    for (int64_t row = 0; row < own.rows; ++row) {
      int64_t count = own.length;
      if constexpr (kVariant == Variant::kCausal) {
        count = std::clamp<int64_t>(own.diagonal.seen + query, 0, count);
        query += own.diagonal.step;
        query -= query >= own.diagonal.queries ? own.diagonal.queries : 0;
      }
      const GradientRow<T, kVariant> line(own.y.template Row<T>(row), own.g.template Row<T>(row),
                                          own.keep.first + row * own.keep.pitch, count);
      visit(row, line, own.dx.template Row<T>(row));
    }
  }

  Matrix y;
  Matrix g;
  Matrix dx;  // Null, with strides of 0, if it is not wanted.
  KeepMask::Lines keep;
  int64_t rows;
  int64_t length;
  Diagonal diagonal;
};

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
