// What matrix kernels multiply. A word is 32 bits: two bf16 where the processor has their dot
// product, and otherwise one f32. Either is held as a float.
#if defined(FERRULE_CPU_WORDS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_WORDS_INL_H_
#undef FERRULE_CPU_WORDS_INL_H_
#else
#define FERRULE_CPU_WORDS_INL_H_
#endif

#include <algorithm>
#include <type_traits>

#include "backends/cpu/widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

template <class T>
inline constexpr bool kPaired = std::is_same_v<T, BF16> && HWY_NATIVE_DOT_BF16;
// The type in which T's are multiplied.
template <class T>
using Factor = std::conditional_t<kPaired<T>, BF16, float>;
template <class T>
inline constexpr int64_t kPerWord = kPaired<T> ? 2 : 1;
template <class T>
inline constexpr int64_t kPerVector = kPerWord<T> * kFloats;

template <class T>
HWY_INLINE FloatVector LoadWords(const T* from) {
  if constexpr (kPaired<T>) {
    return hn::BitCast(Floats(), hn::LoadU(hn::ScalableTag<T>(), from));
  } else {
    return LoadWide(Floats(), from);
  }
}

// `count` elements, at most a vector's worth, and then zeros.
template <class T>
HWY_INLINE FloatVector LoadWords(const T* from, int64_t count) {
  if constexpr (kPaired<T>) {
    return hn::BitCast(Floats(), hn::LoadN(hn::ScalableTag<T>(), from, count));
  } else {
    return LoadPartial(Floats(), from, count);
  }
}

template <class T>
HWY_INLINE FloatVector MulAddWords(FloatVector a, FloatVector b, FloatVector sum) {
  if constexpr (kPaired<T>) {
    const hn::ScalableTag<T> pairs;
    auto unused = hn::Zero(Floats());  // The native instruction has one sum.
    return hn::ReorderWidenMulAccumulate(Floats(), hn::BitCast(pairs, a), hn::BitCast(pairs, b),
                                         sum, unused);
  } else {
    return hn::MulAdd(a, b, sum);
  }
}

// Two vectors of words for as many columns. load(row, i) gives a row's elements from column i on,
// for row 0 and, if paired, row 1.
template <class T, class Load>
HWY_INLINE VectorPair<Floats> ColumnWords(const Load& load) {
  if constexpr (kPaired<T>) {
    const hn::ScalableTag<uint16_t> halves;
    const auto first = hn::BitCast(halves, load(0, 0));
    const auto second = hn::BitCast(halves, load(1, 0));
    return {hn::BitCast(Floats(), hn::InterleaveWholeLower(halves, first, second)),
            hn::BitCast(Floats(), hn::InterleaveWholeUpper(halves, first, second))};
  } else {
    return {load(0, 0), load(0, kFloats)};
  }
}

template <class T>
HWY_INLINE VectorPair<Floats> LoadColumnWords(const T* const* rows, int64_t first) {
  return ColumnWords<T>([&](int row, int64_t i)
                            FERRULE_INLINE { return LoadWords(rows[row] + first + i); });
}

// `count` columns, and then zeros.
template <class T>
HWY_INLINE VectorPair<Floats> LoadFirstColumnWords(const T* const* rows, int64_t count) {
  return ColumnWords<T>([&](int row, int64_t i) FERRULE_INLINE {
    return LoadWords(rows[row] + i, std::clamp<int64_t>(count - i, 0, kPerVector<T>));
  });
}

// One vector of words from vectors[0] and, if paired, vectors[1].
template <class T>
HWY_INLINE FloatVector AsWords(const FloatVector* vectors) {
  if constexpr (kPaired<T>) {
    const hn::ScalableTag<uint16_t> halves;
    const auto lanes = hn::Iota(halves, 0);
    const auto order = hn::Or(hn::ShiftRight<1>(lanes), hn::Mul(hn::And(lanes, hn::Set(halves, 1)),
                                                                hn::Set(halves, kFloats)));
    const auto in_turn =
        hn::BitCast(halves, hn::OrderedDemote2To(hn::ScalableTag<T>(), vectors[0], vectors[1]));
    return hn::BitCast(Floats(), hn::TableLookupLanes(in_turn, hn::IndicesFromVec(halves, order)));
  } else {
    return vectors[0];
  }
}

// Room for the words of a row, with what StageWords pads it by.
template <class T>
constexpr int64_t WordPitch(int64_t length) {
  return RoundUp(length, 2 * kFloats) / kPerWord<T>;
}

// Pads with zeros.
template <class T>
HWY_INLINE void StageWords(const Matrix& row, int64_t length, float* words) {
  if constexpr (kPaired<T>) {
    if (length % kPerVector<T> != 0) {
      hn::Store(hn::Zero(Floats()), Floats(), words + WordPitch<T>(length) - kFloats);
    }
    if (row.has_dense_rows()) return CopyBytes(row.data, words, length * sizeof(T));
    Gather(row, 1, length, reinterpret_cast<std::byte*>(words));
  } else {
    WidenRow(row, length, words);
  }
}

// Calls visit(std::integral_constant<int, count>()), for a count from 1 to kMost.
template <int kMost, class Visit>
HWY_INLINE void WithCount(int64_t count, const Visit& visit) {
  if constexpr (kMost > 1) {
    if (count < kMost) return WithCount<kMost - 1>(count, visit);
  }
  visit(std::integral_constant<int, kMost>());
}

// Rows that lie anywhere, as those of a paged cache do.
struct RowList {
  template <class T>
  const T* Row(int64_t index) const {
    return reinterpret_cast<const T*>(starts[index] + offset);
  }
  uintptr_t Address(int64_t index) const {
    return reinterpret_cast<uintptr_t>(starts[index]) + offset;
  }
  RowList From(int64_t index) const { return {starts + index, offset}; }

  const std::byte* const* starts;
  int64_t offset;  // In bytes, from each start.
};

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
