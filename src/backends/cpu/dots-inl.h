// The product of a few rows with many, which are read once and where they lie. Memory bounds it.
#if defined(FERRULE_CPU_DOTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_DOTS_INL_H_
#undef FERRULE_CPU_DOTS_INL_H_
#else
#define FERRULE_CPU_DOTS_INL_H_
#endif

#include "backends/cpu/words-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// Evenly spaced rows that will be read next. Rows that follow each other with no gap are prefetched
// in the order of their addresses, which memory serves far faster than several at once.
struct RowsAhead {
  uintptr_t address;
  int64_t row_stride;  // In bytes.
  int64_t element_size;
  bool is_gapless;
};

struct Dots {
  const float* words;  // The few rows, staged.
  int64_t pitch;
  int64_t rows;
  int64_t depth;    // In elements.
  RowList many;     // kFloats dense rows.
  RowsAhead ahead;  // As many.
  float* sums;      // Receives a vector for each of the few rows.
  int64_t sums_pitch;
};

inline constexpr int kMostDotRows = kHas32Registers ? 8 : 4;

// Lanes are added up within blocks of four first, where shuffles are cheapest.
HWY_INLINE FloatVector FoldPair(FloatVector a, FloatVector b) {
  return hn::Add(hn::InterleaveLower(Floats(), a, b), hn::InterleaveUpper(Floats(), a, b));
}

// Given two folded pairs. Each block then has a partial sum of each of the four vectors.
HWY_INLINE FloatVector FoldQuad(FloatVector a, FloatVector b) {
  const hn::Repartition<uint64_t, Floats> wide;
  const auto low = hn::InterleaveLower(wide, hn::BitCast(wide, a), hn::BitCast(wide, b));
  const auto high = hn::InterleaveUpper(wide, hn::BitCast(wide, a), hn::BitCast(wide, b));
  return hn::Add(hn::BitCast(Floats(), low), hn::BitCast(Floats(), high));
}

// The sums of kFloats vectors, from their quads.
template <class D, class Quad>
HWY_INLINE hn::Vec<D> FoldBlocks(D d, const Quad& quad) {
  static_assert(kLanes<D> <= 16);
  if constexpr (kLanes<D> == 4) {
    return quad(0);
  } else {
    const auto half = [&](int i) FERRULE_INLINE {
      if constexpr (kLanes<D> == 8) return quad(i);
      const auto low = quad(i);
      const auto high = quad(i + 2);
      return hn::Add(hn::ConcatLowerLower(d, high, low), hn::ConcatUpperUpper(d, high, low));
    };
    const auto even = half(0);
    const auto odd = half(1);
    return hn::Add(hn::InterleaveEvenBlocks(d, even, odd), hn::InterleaveOddBlocks(d, even, odd));
  }
}

// Several passes over the same rows share the prefetching, so that memory is never idle.
template <class T, int kRows>
HWY_NOINLINE void DotRows(const Dots& dots, int64_t first_row, int64_t pass, int64_t passes) {
  const Floats d;
  constexpr int kColumns = kRows <= (kHas32Registers ? 6 : 2) ? 4 : 2;
  const int64_t pitch = dots.pitch;
  const int64_t depth = dots.depth;
  const int64_t step_bytes =
      kPerVector<T> * dots.ahead.element_size * (dots.ahead.is_gapless ? kColumns : 1);
  const int64_t fetch_step = passes == 1 ? step_bytes : CeilDiv(step_bytes, passes);
  const int64_t fetch_spread =
      dots.ahead.is_gapless ? fetch_step / kColumns : dots.ahead.row_stride;
  const uintptr_t fetch_start = dots.ahead.address + pass * fetch_step * (depth / kPerVector<T>);
  HWY_ALIGN float partials[kFloats / kColumns][kRows][kFloats];
  for (int64_t first = 0; first < kFloats; first += kColumns) {
    const T* many[kColumns];
    FloatVector sums[kRows][kColumns];
    for (int column = 0; column < kColumns; ++column) {
      many[column] = dots.many.Row<T>(first + column);
      for (int row = 0; row < kRows; ++row) sums[row][column] = hn::Zero(d);
    }
    const float* words = dots.words + first_row * pitch;
    const auto step = [&](const auto& load) FERRULE_INLINE {
      FloatVector others[kColumns];
      for (int column = 0; column < kColumns; ++column) others[column] = load(column);
      HWY_UNROLL(8)
      for (int row = 0; row < kRows; ++row) {
        const FloatVector own = hn::Load(d, words + row * pitch);
        for (int column = 0; column < kColumns; ++column) {
          sums[row][column] = MulAddWords<T>(own, others[column], sums[row][column]);
        }
      }
      words += kFloats;
    };
    int64_t i = 0;
    uintptr_t fetch = fetch_start + first * dots.ahead.row_stride;
    for (; i + kPerVector<T> <= depth; i += kPerVector<T>, fetch += fetch_step) {
      step([&](int column) FERRULE_INLINE {
        PrefetchBytes(fetch + column * fetch_spread, 1);
        return LoadWords(many[column] + i);
      });
    }
    if (i < depth) {
      step([&](int column) FERRULE_INLINE { return LoadWords(many[column] + i, depth - i); });
    }
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row) {
      auto folded = FoldPair(sums[row][0], sums[row][1]);
      if constexpr (kColumns == 4) folded = FoldQuad(folded, FoldPair(sums[row][2], sums[row][3]));
      hn::Store(folded, d, partials[first / kColumns][row]);
    }
  }
  for (int row = 0; row < kRows; ++row) {
    const auto quad = [&](int i) FERRULE_INLINE {
      if constexpr (kColumns == 4) return hn::Load(d, partials[i][row]);
      return FoldQuad(hn::Load(d, partials[2 * i][row]), hn::Load(d, partials[2 * i + 1][row]));
    };
    hn::Store(FoldBlocks(d, quad), d, dots.sums + (first_row + row) * dots.sums_pitch);
  }
}

// Calls visit(first, count, pass, passes), with a constant count, to cover rows in even passes.
template <int kMost, class Visit>
HWY_INLINE void InEvenPasses(int64_t rows, const Visit& visit) {
  const auto passes = CeilDiv<int64_t>(rows, kMost);
  for (int64_t first = 0, pass = 0; pass < passes; ++pass) {
    const int64_t count = pass + 1 == passes ? rows - first : CeilDiv(rows - first, passes - pass);
    WithCount<kMost>(count,
                     [&](auto constant) FERRULE_INLINE { visit(first, constant, pass, passes); });
    first += count;
  }
}

template <class T>
HWY_INLINE void TakeDots(const Dots& dots) {
  InEvenPasses<kMostDotRows>(dots.rows,
                             [&](int64_t first, auto rows, int64_t pass, int64_t passes)
                                 FERRULE_INLINE { DotRows<T, rows>(dots, first, pass, passes); });
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
