// Sums that stay accurate, and reductions of many rows at once.
#if defined(FERRULE_CPU_REDUCE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_REDUCE_INL_H_
#undef FERRULE_CPU_REDUCE_INL_H_
#else
#define FERRULE_CPU_REDUCE_INL_H_
#endif

#include "backends/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// A sum whose error does not grow with the number of terms.
template <class V>
HWY_INLINE void AddCompensated(V term, V& sum, V& lost) {
  const V total = hn::Add(sum, term);
  lost = hn::Add(lost, hn::Add(hn::Sub(sum, total), term));
  sum = total;
}

// The value of such a sum, which may be infinite.
template <class V>
HWY_INLINE V Settled(V sum, V lost) {
  return hn::Add(sum, hn::IfThenElseZero(hn::IsFinite(sum), lost));
}

// Combines neighbouring lanes of kCount vectors until they fit in one.
template <int64_t kCount, class D, class Combine>
HWY_INLINE hn::Vec<D> FoldVectors(D d, const hn::TFromD<D>* vectors, const Combine& combine) {
  if constexpr (kCount == 1) {
    return hn::Load(d, vectors);
  } else {
    const auto low = FoldVectors<kCount / 2>(d, vectors, combine);
    const auto high = FoldVectors<kCount / 2>(d, vectors + kCount / 2 * kLanes<D>, combine);
    return combine(hn::ConcatEven(d, high, low), hn::ConcatOdd(d, high, low));
  }
}

// Reduces each line's vector in `partials` to a value. Done for many lines at once, this takes
// fewer shuffles, and short lines do not wait on them. Unless there is one line, it reads and
// writes whole groups: a load that follows a masked store waits for every store before that one.
template <class Lane, class Combine>
HWY_NOINLINE void ReduceLines(const Lane* partials, int64_t lines, Lane* values, Combine combine) {
  const hn::ScalableTag<Lane> d;
  constexpr int64_t kN = kLanes<decltype(d)>;
  if (lines == 1) {
    auto v = hn::Load(d, partials);  // The same tree, and so the same bits, with no other lines.
    for (int64_t lanes = kN; lanes > 1; lanes /= 2) {
      v = combine(hn::ConcatEven(d, v, v), hn::ConcatOdd(d, v, v));
    }
    *values = hn::GetLane(v);
    return;
  }
  for (int64_t line = 0; line < lines; line += kN) {
    hn::StoreU(FoldVectors<kN>(d, partials + line * kN, combine), d, values + line);
  }
}

template <class Lane>
HWY_INLINE void SumLines(const Lane* partials, int64_t lines, Lane* sums) {
  ReduceLines(partials, lines, sums, [](auto a, auto b) FERRULE_INLINE { return hn::Add(a, b); });
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
