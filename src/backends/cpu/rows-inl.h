// Loops over dense rows, which leave no tail to a scalar loop.
#if defined(FERRULE_CPU_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_ROWS_INL_H_
#undef FERRULE_CPU_ROWS_INL_H_
#else
#define FERRULE_CPU_ROWS_INL_H_
#endif

#include <algorithm>
#include <cstring>

#include "backends/cpu/scratch.h"
#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// Calls visit(i) for spans of kSpan that cover [0, count). The last may overlap the one before.
template <int64_t kSpan, class Visit>
HWY_INLINE void CoverWithSpans(int64_t count, const Visit& visit) {
  for (int64_t i = 0; i + kSpan < count; i += kSpan) visit(i);
  visit(count - kSpan);
}

// Faster than a call to memcpy for the short rows that kernels copy.
HWY_INLINE void CopyBytes(const void* from, void* to, int64_t count) {
  const hn::ScalableTag<uint8_t> d;
  if (count < kLanes<decltype(d)>) return void(std::memcpy(to, from, count));
  CoverWithSpans<kLanes<decltype(d)>>(count, [&](int64_t i) FERRULE_INLINE {
    hn::StoreU(hn::LoadU(d, static_cast<const uint8_t*>(from) + i), d,
               static_cast<uint8_t*>(to) + i);
  });
}

// The address need not be valid.
HWY_INLINE void PrefetchBytes(uintptr_t address, int64_t count) {
  for (int64_t i = 0; i < count; i += kCacheLine) {
    hwy::Prefetch(reinterpret_cast<const char*>(address + i));  // NOLINT(*-int-to-ptr)
  }
}

// Calls use(i, vector) for each vector of a dense row. Lanes past its end hold `padding`.
template <class D, class T, class Use>
HWY_INLINE void ReadRow(D d, const T* row, int64_t count, hn::Vec<D> padding, const Use& use) {
  constexpr int64_t kN = kLanes<D>;
  int64_t i = 0;
  for (; i + 2 * kN <= count; i += 2 * kN) {
    use(i, LoadWide(d, row + i));
    use(i + kN, LoadWide(d, row + i + kN));
  }
  if (i + kN <= count) {
    use(i, LoadWide(d, row + i));
    i += kN;
  }
  if (i < count) {
    use(i, hn::IfThenElse(hn::FirstN(d, count - i), LoadLast(d, row, i, count), padding));
  }
}

// Two vectors' worth of columns of dense rows. A row's last span may be partial.
template <class D, bool kWhole>
struct Span {
  // Lanes past the row's end are zero.
  template <class T>
  HWY_INLINE VectorPair<D> Load(const T* row) const {
    const D d;
    if (kWhole) return {LoadWide(d, row + begin), LoadWide(d, row + begin + kN)};
    const auto last = [&](int64_t from) FERRULE_INLINE {
      const auto v = LoadLast(d, row, from, end);
      return HWY_MEM_OPS_MIGHT_FAULT ? hn::IfThenElseZero(hn::FirstN(d, end - from), v) : v;
    };
    if (end - begin <= kN) return {last(begin), hn::Zero(d)};
    return {LoadWide(d, row + begin), last(begin + kN)};
  }

  template <class T>
  HWY_INLINE void Store(VectorPair<D> pair, T* row) const {
    const D d;
    if (kWhole) return StorePair(d, pair, row + begin);
    const bool has_high = end - begin > kN;
    const int64_t from = has_high ? begin + kN : begin;
    if (has_high) StoreNarrow(d, pair.low, row + begin);
    hn::StoreN(Narrow<T>(d, has_high ? pair.high : pair.low), hn::Rebind<T, D>(), row + from,
               end - from);
  }

  // For element-wise work.
  template <class T>
  HWY_INLINE VectorPair<D> LoadInAnyOrder(const T* row) const {
    return kWhole ? LoadUnordered(D(), row + begin) : Load(row);
  }

  template <class T>
  HWY_INLINE void StoreInThatOrder(VectorPair<D> pair, T* row) const {
    kWhole ? StoreUnordered(D(), pair, row + begin) : Store(pair, row);
  }

  HWY_INLINE VectorPair<D> ZeroPastEnd(VectorPair<D> pair) const {
    if (kWhole) return pair;
    return {hn::IfThenElseZero(hn::FirstN(D(), end - begin), pair.low),
            hn::IfThenElseZero(hn::FirstN(D(), std::max<int64_t>(end - begin - kN, 0)), pair.high)};
  }

  HWY_INLINE int64_t size() const { return kWhole ? 2 * kN : end - begin; }

  // `row` need not be valid.
  template <class T>
  HWY_INLINE void Prefetch(uintptr_t row) const {
    PrefetchBytes(row + begin * sizeof(T), 2 * kN * sizeof(T));
  }

  static constexpr int64_t kN = kLanes<D>;
  int64_t begin;
  int64_t end;
};

// Calls visit(span) to cover [begin, end) exactly once.
template <class D, class Visit>
HWY_INLINE void ForEachSpan(D /*d*/, int64_t begin, int64_t end, const Visit& visit) {
  for (; begin + 2 * kLanes<D> <= end; begin += 2 * kLanes<D>) visit(Span<D, true>{begin, end});
  if (begin < end) visit(Span<D, false>{begin, end});
}

// Applies `op` to the low vectors of the pairs, and then to the high ones.
template <class Op, class D, class... Pairs>
HWY_INLINE VectorPair<D> Both(const Op& op, VectorPair<D> first, Pairs... rest) {
  return {op(first.low, rest.low...), op(first.high, rest.high...)};
}

// Fills [begin, end) of a dense row from make(i), the vector that starts at element i. The last
// store may overlap earlier elements, even before `begin`, so `make` must not read the row.
template <Range kRange, class D, class T, class Make>
HWY_INLINE void WriteRow(D d, T* row, int64_t begin, int64_t end, const Make& make) {
  constexpr int64_t kN = kLanes<D>;
  if (end >= 2 * kN) {
    CoverWithSpans<2 * kN>(end - begin, [&](int64_t i) FERRULE_INLINE {
      StorePair<kRange>(d, {make(begin + i), make(begin + i + kN)}, row + begin + i);
    });
  } else if (end >= kN) {
    if (end > kN) StoreNarrow(d, make(0), row);
    StoreNarrow(d, make(end - kN), row + end - kN);
  } else {
    hn::StoreN(Narrow<T>(d, make(0)), hn::Rebind<T, D>(), row, end);
  }
}

// Calls visit(d, i) to cover [begin, end) exactly once, ending on ever narrower vectors. This is
// the loop for work in place. The length is a multiple of kFewestLanes.
template <int64_t kFewestLanes = 1, class D, class Visit>
HWY_INLINE void ForEachVector(D d, int64_t begin, int64_t end, const Visit& visit) {
  for (; begin + kLanes<D> <= end; begin += kLanes<D>) visit(d, begin);
  if constexpr (kLanes<D> > kFewestLanes) {
    if (begin < end) ForEachVector<kFewestLanes>(hn::Half<D>(), begin, end, visit);
  }
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
