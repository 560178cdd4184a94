// Loads any floating type as vectors of f32 or f64, and stores them back, rounding once.
// Like every -inl.h file, this is compiled once for each SIMD target.
#if defined(FERRULE_CPU_VECTORS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_VECTORS_INL_H_
#undef FERRULE_CPU_VECTORS_INL_H_
#else
#define FERRULE_CPU_VECTORS_INL_H_
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/dtype.h"

// For lambdas in inner loops. Left to itself GCC calls some, and deletes those that only prefetch.
// Under sanitizers, the huge functions that result would take minutes to compile.
#if HWY_IS_ASAN
#define FERRULE_INLINE HWY_ATTR
#else
#define FERRULE_INLINE HWY_ATTR __attribute__((always_inline))
#endif

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using F16 = hwy::float16_t;
using BF16 = hwy::bfloat16_t;

template <class D>
inline constexpr int64_t kLanes = hn::MaxLanes(D());

using Floats = hn::ScalableTag<float>;
using FloatVector = hn::Vec<Floats>;
inline constexpr int64_t kFloats = kLanes<Floats>;
inline constexpr bool kHas32Registers = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64;
inline constexpr bool kMasksAreFree = !HWY_MEM_OPS_MIGHT_FAULT;  // In loads and stores.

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

// Elements [begin, end) of a row, at most a vector, in the lowest lanes. The others are any value.
template <class D, class T>
HWY_INLINE hn::Vec<D> LoadLast(D d, const T* row, int64_t begin, int64_t end) {
  // Without masked loads, it is cheaper to reach back into the row and shift.
  if (HWY_MEM_OPS_MIGHT_FAULT && end >= kLanes<D>) {
    const hn::RebindToSigned<D> lanes;
    const auto shifted =
        hn::Add(hn::Iota(lanes, 0), hn::Set(lanes, static_cast<int32_t>(begin - end)));
    const auto from = hn::IndicesFromVec(d, hn::And(shifted, hn::Set(lanes, kLanes<D> - 1)));
    return hn::TableLookupLanes(LoadWide(d, row + end - kLanes<D>), from);
  }
  return LoadPartial(d, row + begin, end - begin);
}

template <class D, class T>
HWY_INLINE void StoreNarrow(D d, hn::Vec<D> v, T* to) {
  hn::StoreU(Narrow<T>(d, v), hn::Rebind<T, D>(), to);
}

template <class D>
struct VectorPair {
  hn::Vec<D> low;
  hn::Vec<D> high;
};

// kModerate promises that every value is NaN or below 2^110 in magnitude, as a probability is.
enum class Range : uint8_t { kAny, kModerate };

inline constexpr bool kRoundsToBF16Natively = HWY_TARGET == HWY_AVX3_ZEN4;

// Rounds f32 to nearest even, given the upper and lower halves of their bits. They are results of
// arithmetic, so any NaN is quiet.
template <class D>
HWY_INLINE hn::Vec<hn::Rebind<BF16, D>> RoundHalvesToBF16(D d, hn::Vec<D> upper, hn::Vec<D> lower) {
  const auto below_half = hn::OrAnd(hn::Set(d, 0x7FFE), upper, hn::Set(d, 1));
  const auto carry = hn::ShiftRight<15>(hn::AverageRound(lower, below_half));
  // Saturating, and then never decreasing, keeps a NaN of all ones from wrapping to zero.
  const hn::RebindToSigned<D> integers;
  const auto rounded = hn::BitCast(integers, hn::SaturatedAdd(upper, carry));
  return hn::BitCast(hn::Rebind<BF16, D>(), hn::Max(rounded, hn::BitCast(integers, upper)));
}

template <Range kRange, class D>
HWY_INLINE hn::Vec<hn::Repartition<BF16, D>> RoundToBF16(D d, VectorPair<D> pair) {
  const hn::Repartition<BF16, D> packed;
  const hn::Repartition<uint16_t, D> halves;
  if constexpr (kRoundsToBF16Natively || kRange == Range::kAny) {
    return hn::OrderedDemote2To(packed, pair.low, pair.high);
  } else {
    // Veltkamp's split: beside 2^16 times itself, a value has room for its top 8 bits alone.
    const auto round = [&](auto v) FERRULE_INLINE {
      const auto shift = hn::Set(d, 0x1p16F);
      return hn::BitCast(halves, hn::NegMulAdd(v, shift, hn::MulAdd(v, shift, v)));
    };
    return hn::BitCast(packed, hn::ConcatOdd(halves, round(pair.high), round(pair.low)));
  }
}

// Stores two vectors to consecutive memory, which for bf16 is cheaper than one at a time.
template <Range kRange = Range::kAny, class D, class T>
HWY_INLINE void StorePair(D d, VectorPair<D> pair, T* to) {
  if constexpr (std::is_same_v<T, BF16> && std::is_same_v<hn::TFromD<D>, float>) {
    hn::StoreU(RoundToBF16<kRange>(d, pair), hn::Repartition<T, D>(), to);
  } else {
    StoreNarrow(d, pair.low, to);
    StoreNarrow(d, pair.high, to + kLanes<D>);
  }
}

// For element-wise work, two vectors of elements in whichever order is cheapest. That is even then
// odd ones for bf16, which needs no shuffles either way.
template <class T>
inline constexpr bool kSplitsEvenFromOdd = std::is_same_v<T, BF16> && !kRoundsToBF16Natively;

template <class D, class T>
HWY_INLINE VectorPair<D> LoadUnordered(D d, const T* from) {
  if constexpr (kSplitsEvenFromOdd<T>) {
    const auto packed = hn::LoadU(hn::Repartition<T, D>(), from);
    return {hn::PromoteEvenTo(d, packed), hn::PromoteOddTo(d, packed)};
  } else {
    return {LoadWide(d, from), LoadWide(d, from + kLanes<D>)};
  }
}

template <class D, class T>
HWY_INLINE void StoreUnordered(D d, VectorPair<D> pair, T* to) {
  if constexpr (kSplitsEvenFromOdd<T>) {
    const hn::Repartition<uint16_t, D> halves;
    const auto even = hn::BitCast(hn::RebindToUnsigned<D>(), pair.low);
    const auto odd = hn::BitCast(hn::RebindToUnsigned<D>(), pair.high);
    const auto upper =
        hn::OddEven(hn::BitCast(halves, odd), hn::BitCast(halves, hn::ShiftRight<16>(even)));
    const auto lower =
        hn::OddEven(hn::BitCast(halves, hn::ShiftLeft<16>(odd)), hn::BitCast(halves, even));
    hn::StoreU(RoundHalvesToBF16(halves, upper, lower), hn::Repartition<T, D>(), to);
  } else {
    StorePair(d, pair, to);
  }
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
