// The product of a few rows with many, which are read once and where they lie. Memory bounds it.
#if defined(FERRULE_CPU_DOTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_DOTS_INL_H_
#undef FERRULE_CPU_DOTS_INL_H_
#else
#define FERRULE_CPU_DOTS_INL_H_
#endif

#include "backends/cpu/reduce-inl.h"
#include "backends/cpu/words-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

struct Dots {
  const float* words;  // The few rows, staged.
  int64_t pitch;
  int64_t rows;
  int64_t depth;  // In elements.
  RowList many;   // kFloats dense rows.
  RowList ahead;  // As many, to prefetch.
  float* sums;    // Receives a vector for each of the few rows.
  int64_t sums_pitch;
};

inline constexpr int kDotColumns = 4;
inline constexpr int kMostDotRows = kHas32Registers ? 6 : 3;

// Several passes over the same rows share the prefetching, so that memory is never idle.
template <class T, int kRows>
HWY_NOINLINE void DotRows(const Dots& dots, int64_t first_row, int64_t fetch_step,
                          int64_t fetch_start) {
  const Floats d;
  const int64_t pitch = dots.pitch;
  const int64_t depth = dots.depth;
  HWY_ALIGN float partials[kRows][kFloats * kFloats];
  for (int64_t first = 0; first < kFloats; first += kDotColumns) {
    const T* many[kDotColumns];
    uintptr_t ahead[kDotColumns];
    FloatVector sums[kRows][kDotColumns];
    for (int column = 0; column < kDotColumns; ++column) {
      many[column] = dots.many.Row<T>(first + column);
      ahead[column] = dots.ahead.Address(first + column);
      for (int row = 0; row < kRows; ++row) sums[row][column] = hn::Zero(d);
    }
    const float* words = dots.words + first_row * pitch;
    const auto step = [&](const auto& load) FERRULE_INLINE {
      FloatVector few[kRows];
      for (int row = 0; row < kRows; ++row) few[row] = hn::Load(d, words + row * pitch);
      HWY_UNROLL(4)
      for (int column = 0; column < kDotColumns; ++column) {
        const FloatVector other = load(column);
        for (int row = 0; row < kRows; ++row) {
          sums[row][column] = MulAddWords<T>(few[row], other, sums[row][column]);
        }
      }
      words += kFloats;
    };
    int64_t i = 0;
    for (int64_t fetched = fetch_start; i + kPerVector<T> <= depth;
         i += kPerVector<T>, fetched += fetch_step) {
      step([&](int column) FERRULE_INLINE {
        PrefetchFar(ahead[column] + fetched);
        return LoadWords(many[column] + i);
      });
    }
    if (i < depth) {
      step([&](int column) FERRULE_INLINE { return LoadWords(many[column] + i, depth - i); });
    }
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row) {
      for (int column = 0; column < kDotColumns; ++column) {
        hn::Store(sums[row][column], d, partials[row] + (first + column) * kFloats);
      }
    }
  }
  const auto add = [](auto a, auto b) FERRULE_INLINE { return hn::Add(a, b); };
  HWY_UNROLL(1)
  for (int row = 0; row < kRows; ++row) {
    hn::Store(FoldVectors<kFloats>(d, partials[row], add), d,
              dots.sums + (first_row + row) * dots.sums_pitch);
  }
}

// Calls visit(first, count, pass, passes), with a constant count, to cover rows in even passes.
template <int kMost, class Visit>
HWY_INLINE void InEvenPasses(int64_t rows, const Visit& visit) {
  const int64_t passes = CeilDiv<int64_t>(rows, kMost);
  for (int64_t first = 0, pass = 0; pass < passes; ++pass) {
    const int64_t count = pass + 1 == passes ? rows - first : CeilDiv(rows - first, passes - pass);
    WithCount<kMost>(count,
                     [&](auto constant) FERRULE_INLINE { visit(first, constant, pass, passes); });
    first += count;
  }
}

template <class T>
HWY_INLINE void TakeDots(const Dots& dots) {
  constexpr int64_t kStepBytes = kPerVector<T> * sizeof(T);
  InEvenPasses<kMostDotRows>(
      dots.rows, [&](int64_t first, auto rows, int64_t pass, int64_t passes) FERRULE_INLINE {
        const int64_t fetch_step = passes == 1 ? kStepBytes : CeilDiv(kStepBytes, passes);
        DotRows<T, rows>(dots, first, fetch_step, pass * fetch_step * (dots.depth / kPerVector<T>));
      });
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
