// Rotates dense heads.
#if defined(FERRULE_ROTARY_CPU_HEADS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_ROTARY_CPU_HEADS_INL_H_
#undef FERRULE_ROTARY_CPU_HEADS_INL_H_
#else
#define FERRULE_ROTARY_CPU_HEADS_INL_H_
#endif

#include "backends/cpu/copy.h"
#include "backends/cpu/rows-inl.h"
#include "ops/rotary_embedding/rotary_embedding.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

inline constexpr int64_t kFloatPair = 2 * kLanes<Floats>;

// One token's angles in f32, laid out as its heads are loaded, so all heads share the conversion.
// NeoX has a cosine and a sine for each pair. The interleaved style has them for each element, the
// sine carrying the sign with which the element's partner is added.
struct Angles {
  float* cosines;
  float* sines;
};

// Puts whole pairs of vectors in the order of LoadUnordered.
HWY_INLINE void SplitEvenFromOdd(float* values, int64_t count) {
  const Floats d;
  for (int64_t i = 0; i + kFloatPair <= count; i += kFloatPair) {
    const auto pair = LoadUnordered(d, values + i);
    StorePair(d, {hn::ConcatEven(d, pair.high, pair.low), hn::ConcatOdd(d, pair.high, pair.low)},
              values + i);
  }
}

template <class T>
void ReadAngles(const RotaryParams& params, const T* row, Angles angles) {
  const Floats d;
  const int64_t pairs = params.width / 2;
  const bool is_neox = params.is_neox;
  const auto direction = hn::Set(d, params.inverse ? -1.0F : 1.0F);
  const auto put = [&](auto first, auto second, float* to, int64_t i) FERRULE_INLINE {
    if (is_neox) return hn::Store(second, d, to + i);
    hn::StoreInterleaved2(first, second, d, to + 2 * i);
  };
  ReadRow(d, row, pairs, hn::Zero(d),
          [&](int64_t i, auto cosine) FERRULE_INLINE { put(cosine, cosine, angles.cosines, i); });
  ReadRow(d, row + pairs, pairs, hn::Zero(d), [&](int64_t i, auto v) FERRULE_INLINE {
    const auto sine = hn::Mul(v, direction);
    put(hn::Neg(sine), sine, angles.sines, i);
  });
  if (params.dtype == FERRULE_BF16 && kSplitsEvenFromOdd<BF16>) {
    SplitEvenFromOdd(angles.cosines, is_neox ? pairs : params.width);
    SplitEvenFromOdd(angles.sines, is_neox ? pairs : params.width);
  }
}

// x * cos + partner * sin, or with kSubtract, minus.
template <bool kSubtract = false, class D>
HWY_INLINE hn::Vec<D> Turn(D d, hn::Vec<D> x, hn::Vec<D> partner, Angles angles, int64_t i) {
  const auto straight = hn::Mul(x, hn::LoadU(d, angles.cosines + i));
  const auto sine = hn::LoadU(d, angles.sines + i);
  return kSubtract ? hn::NegMulAdd(partner, sine, straight) : hn::MulAdd(partner, sine, straight);
}

template <bool kSubtract = false>
HWY_INLINE VectorPair<Floats> TurnPair(VectorPair<Floats> x, VectorPair<Floats> partner,
                                       Angles angles, int64_t i) {
  return {Turn<kSubtract>(Floats(), x.low, partner.low, angles, i),
          Turn<kSubtract>(Floats(), x.high, partner.high, angles, i + kLanes<Floats>)};
}

// Far enough ahead to cover the latency of memory.
inline constexpr int64_t kHeadsAhead = 12;

template <class T>
HWY_INLINE void RotateHalves(T* head, uintptr_t ahead, int64_t width, const Angles angles) {
  const int64_t pairs = width / 2;
  T* second_half = head + pairs;
  int64_t i = 0;
  for (; i + kFloatPair <= pairs; i += kFloatPair) {
    PrefetchBytes(ahead + 2 * i * sizeof(T), 2 * kFloatPair * sizeof(T));
    const auto x = LoadUnordered(Floats(), head + i);
    const auto y = LoadUnordered(Floats(), second_half + i);
    const auto new_x = TurnPair<true>(x, y, angles, i);
    const auto new_y = TurnPair(y, x, angles, i);
    StoreUnordered(Floats(), new_x, head + i);
    StoreUnordered(Floats(), new_y, second_half + i);
  }
  if (i == pairs) return;
  PrefetchBytes(ahead + 2 * i * sizeof(T), kCacheLine);
  ForEachVector(Floats(), i, pairs, [&](auto d, int64_t j) FERRULE_INLINE {
    const auto x = LoadWide(d, head + j);
    const auto y = LoadWide(d, second_half + j);
    const auto new_y = Turn(d, y, x, angles, j);
    StoreNarrow(d, Turn<true>(d, x, y, angles, j), head + j);
    StoreNarrow(d, new_y, second_half + j);
  });
}

template <class T>
HWY_INLINE void RotateNeighbours(T* head, uintptr_t ahead, int64_t width, const Angles angles) {
  int64_t i = 0;
  for (; i + kFloatPair <= width; i += kFloatPair) {
    PrefetchBytes(ahead + i * sizeof(T), kFloatPair * sizeof(T));
    const auto x = LoadUnordered(Floats(), head + i);
    VectorPair<Floats> partner = {x.high, x.low};
    if constexpr (!kSplitsEvenFromOdd<T>) {
      partner = {hn::Reverse2(Floats(), x.low), hn::Reverse2(Floats(), x.high)};
    }
    StoreUnordered(Floats(), TurnPair(x, partner, angles, i), head + i);
  }
  if (i == width) return;
  ForEachVector<2>(Floats(), i, width, [&](auto d, int64_t j) FERRULE_INLINE {
    const auto x = LoadWide(d, head + j);
    StoreNarrow(d, Turn(d, x, hn::Reverse2(d, x), angles, j), head + j);
  });
}

// Rotates each row of `heads`. The angles advance by `angle_step` from one row to the next.
template <bool kNeox, class T>
HWY_NOINLINE void RotateRows(const Matrix& given, int64_t rows, int64_t width, Angles angles,
                             int64_t angle_step) {
  const Matrix heads = given;  // A copy, which the stores cannot be thought to change.
  for (int64_t row = 0; row < rows; ++row) {
    const uintptr_t ahead = heads.Address<T>(row + kHeadsAhead);
    if constexpr (kNeox) {
      RotateHalves(heads.Row<T>(row), ahead, width, angles);
    } else {
      RotateNeighbours(heads.Row<T>(row), ahead, width, angles);
    }
    angles = {angles.cosines + angle_step, angles.sines + angle_step};
  }
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
