// Softmax's scores, where they are more than the input as it lies.
#if defined(FERRULE_SOFTMAX_CPU_SCORES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_SOFTMAX_CPU_SCORES_INL_H_
#undef FERRULE_SOFTMAX_CPU_SCORES_INL_H_
#else
#define FERRULE_SOFTMAX_CPU_SCORES_INL_H_
#endif

#include <algorithm>
#include <limits>

#include "backends/cpu/rows-inl.h"
#include "ops/softmax/cpu_plan.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// Sums terms of one type, in order, into `sum`, which may be the first. Unless `partials` is null,
// it receives a vector of maxima for each line.
template <int kTerms, class T, class Lane>
HWY_NOINLINE void AddTerms(const Matrix* terms, const Matrix sum, const TileShape shape,
                           Lane* partials) {
  const hn::ScalableTag<Lane> d;
  constexpr int64_t kN = kLanes<decltype(d)>;
  const auto lowest = hn::Set(d, std::numeric_limits<Lane>::lowest());
  const int64_t whole = shape.width & -kN;
  const auto is_inside = hn::FirstN(d, shape.width - whole);
  Matrix own[kTerms];
  std::copy_n(terms, kTerms, own);
  for (int64_t line = 0; line < shape.lines; ++line) {
    const auto add = [&](int64_t i, const auto& load) FERRULE_INLINE {
      auto v = load(own[0].template Row<const T>(line));
      for (int term = 1; term < kTerms; ++term)
        v = hn::Add(v, load(own[term].template Row<const T>(line)));
      hn::Store(v, d, sum.Row<Lane>(line) + i);
      return v;
    };
    auto largest = lowest;
    if (whole < shape.width) {  // First, as it may read back into the rest.
      const auto last = add(
          whole, [&](const T* row) FERRULE_INLINE { return LoadLast(d, row, whole, shape.width); });
      largest = hn::Max(largest, hn::IfThenElse(is_inside, last, lowest));
    }
    for (int64_t i = 0; i < whole; i += kN) {
      largest = hn::Max(largest,
                        add(i, [&](const T* row) FERRULE_INLINE { return LoadWide(d, row + i); }));
    }
    if (partials != nullptr) hn::Store(hn::Max(lowest, largest), d, partials + line * kN);
  }
}

// Sets what a causal softmax hides to -inf, and leaves a vector of maxima for each line.
template <class Lane>
HWY_NOINLINE void HideFuture(const SoftmaxParams& params, int64_t first_row, const Matrix scores,
                             const TileShape shape, Lane* partials) {
  const hn::ScalableTag<Lane> d;
  constexpr int64_t kN = kLanes<decltype(d)>;
  const auto hidden = hn::Set(d, -std::numeric_limits<Lane>::infinity());
  int64_t query = first_row % params.queries;
  for (int64_t line = 0; line < shape.lines; ++line) {
    Lane* row = scores.Row<Lane>(line);
    const int64_t visible = params.VisibleColumns(query);
    auto largest = hn::Set(d, std::numeric_limits<Lane>::lowest());
    for (int64_t i = 0; i < shape.width; i += kN) {
      const auto v = hn::IfThenElse(hn::FirstN(d, std::clamp<int64_t>(visible - i, 0, kN)),
                                    hn::Load(d, row + i), hidden);
      hn::Store(v, d, row + i);
      largest = hn::Max(largest, v);
    }
    hn::Store(largest, d, partials + line * kN);
    query = query + 1 == params.queries ? 0 : query + 1;
  }
}

// `term` with the type of `room`, where it is copied if need be.
template <class Lane>
Matrix Widened(const Matrix& term, const Matrix& room, TileShape shape) {
  if (term.dtype == room.dtype) return term;
  WithFloatingType(term.dtype, [&]<class T>(T) FERRULE_INLINE {
    AddTerms<1, T, Lane>(&term, room, shape, nullptr);
  });
  return room;
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
