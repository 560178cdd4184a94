// Loads any floating type as vectors of f32 or f64, and stores them back, rounding once.
// Like every -inl.h file, this is compiled once for each SIMD target.
#if defined(FERRULE_CPU_VECTORS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_VECTORS_INL_H_
#undef FERRULE_CPU_VECTORS_INL_H_
#else
#define FERRULE_CPU_VECTORS_INL_H_
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/dtype.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using F16 = hwy::float16_t;
using BF16 = hwy::bfloat16_t;

template <class D>
inline constexpr int64_t kLanes = hn::MaxLanes(D());

// Calls visit(T()) with the C++ type of a floating dtype.
template <class Visit>
HWY_INLINE void WithDataType(DType dtype, const Visit& visit) {
  if (dtype == FERRULE_F32) return visit(float());
  if (dtype == FERRULE_BF16) return visit(BF16());
  return visit(F16());
}

template <class Visit>
HWY_INLINE void WithFloatingType(DType dtype, const Visit& visit) {
  if (dtype == FERRULE_F64) return visit(double());
  return WithDataType(dtype, visit);
}

template <class D, class V>
HWY_INLINE hn::Vec<D> Widen(D d, V v) {
  if constexpr (std::is_same_v<hn::TFromV<V>, hn::TFromD<D>>) {
    return v;
  } else if constexpr (sizeof(hn::TFromV<V>) == 2) {
    const hn::Rebind<float, D> floats;
    auto wide = hn::PromoteTo(floats, v);
    if constexpr (std::is_same_v<hn::TFromV<V>, F16> && (HWY_TARGET & (HWY_SSE2 | HWY_EMU128))) {
      // Highway's emulation reads infinity and NaN as finite values of 2^16 and up.
      const auto special = hn::Ge(hn::Abs(wide), hn::Set(floats, 65536.0F));
      wide = hn::Or(wide, hn::IfThenElseZero(special, hn::Inf(floats)));
    }
    return Widen(d, wide);
  } else {
    return hn::PromoteTo(d, v);
  }
}

template <class T, class D>
HWY_INLINE auto Narrow(D d, hn::Vec<D> v) {
  if constexpr (std::is_same_v<T, hn::TFromD<D>>) {
    return v;
  } else if constexpr (std::is_same_v<T, BF16> && std::is_same_v<hn::TFromD<D>, double>) {
    // By way of f32. Folding the bits that f32 lacks into its last one keeps that step exact.
    const hn::RebindToUnsigned<D> bits;
    const auto lacking = hn::Set(bits, (uint64_t{1} << 29) - 1);
    const auto whole = hn::BitCast(bits, v);
    const auto folded =
        hn::AndNot(lacking, hn::Or(whole, hn::Add(hn::And(whole, lacking), lacking)));
    const hn::Rebind<float, D> floats;
    return Narrow<T>(floats, hn::DemoteTo(floats, hn::BitCast(d, folded)));
  } else {
    return hn::DemoteTo(hn::Rebind<T, D>(), v);
  }
}

template <class D, class T>
HWY_INLINE hn::Vec<D> LoadWide(D d, const T* from) {
  if constexpr (sizeof(T) > sizeof(hn::TFromD<D>)) {
    const hn::Half<D> half;
    const hn::Rebind<T, decltype(half)> wide;
    return hn::Combine(d, hn::DemoteTo(half, hn::LoadU(wide, from + kLanes<D> / 2)),
                       hn::DemoteTo(half, hn::LoadU(wide, from)));
  } else {
    return Widen(d, hn::LoadU(hn::Rebind<T, D>(), from));
  }
}

// Reads `count` elements, fewer than a vector. The other lanes are zero.
template <class D, class T>
HWY_INLINE hn::Vec<D> LoadPartial(D d, const T* from, int64_t count) {
  if constexpr (sizeof(T) > sizeof(hn::TFromD<D>)) {
    T padded[kLanes<D>] = {};
    std::memcpy(padded, from, count * sizeof(T));
    return LoadWide(d, padded);
  } else {
    return Widen(d, hn::LoadN(hn::Rebind<T, D>(), from, count));
  }
}

template <class D, class T>
HWY_INLINE void StoreNarrow(D d, hn::Vec<D> v, T* to) {
  hn::StoreU(Narrow<T>(d, v), hn::Rebind<T, D>(), to);
}

// Stores two vectors to consecutive memory, which for bf16 is cheaper than one at a time.
template <class D, class T>
HWY_INLINE void StorePair(D d, hn::Vec<D> first, hn::Vec<D> second, T* to) {
  if constexpr (std::is_same_v<T, BF16> && std::is_same_v<hn::TFromD<D>, float>) {
    const hn::Repartition<T, D> packed;
    hn::StoreU(hn::OrderedDemote2To(packed, first, second), packed, to);
  } else {
    StoreNarrow(d, first, to);
    StoreNarrow(d, second, to + kLanes<D>);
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
    use(i, hn::IfThenElse(hn::FirstN(d, count - i), LoadPartial(d, row + i, count - i), padding));
  }
}

// Fills a dense row from make(i), the vector that starts at element i. The last vector may overlap
// the one before it, so `make` must not read the row.
template <class D, class T, class Make>
HWY_INLINE void WriteRow(D d, T* row, int64_t count, const Make& make) {
  constexpr int64_t kN = kLanes<D>;
  if (count < kN) {
    if (count > 0) hn::StoreN(Narrow<T>(d, make(0)), hn::Rebind<T, D>(), row, count);
    return;
  }
  int64_t i = 0;
  for (; i + 2 * kN <= count; i += 2 * kN) StorePair(d, make(i), make(i + kN), row + i);
  if (i + kN < count) StoreNarrow(d, make(i), row + i);
  if (i < count) StoreNarrow(d, make(count - kN), row + count - kN);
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
