// Plain softmax with vectors across rows, one row to a lane. It needs no horizontal reductions, and
// suits an axis that is not the innermost in memory, or rows shorter than a vector.
#if defined(FERRULE_SOFTMAX_CPU_COLUMNS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_SOFTMAX_CPU_COLUMNS_INL_H_
#undef FERRULE_SOFTMAX_CPU_COLUMNS_INL_H_
#else
#define FERRULE_SOFTMAX_CPU_COLUMNS_INL_H_
#endif

#include <algorithm>
#include <limits>

#include "backends/cpu/parallel.h"
#include "ops/softmax/cpu_plan.h"
#include "ops/softmax/cpu_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// Some neighbouring softmax rows, held as the columns of a matrix.
template <class Lane>
struct Strip {
  Lane* values;
  int64_t pitch;
  int64_t length;
  int64_t width;
  Lane* maxima;
  Lane* sums;
  Lane* lost;
};

// Reads `count` lines of the strip, starting at line `first`.
template <class T, class Lane>
HWY_NOINLINE void ReadStrip(const Matrix from, const Strip<Lane> strip, int64_t first,
                            int64_t count) {
  const hn::ScalableTag<Lane> d;
  for (int64_t line = 0; line < count; ++line) {
    Lane* values = strip.values + (first + line) * strip.pitch;
    const Lane* before = first + line == 0 ? values : strip.maxima;
    ReadRow(d, from.Row<const T>(line), strip.width, hn::Zero(d), [&](int64_t i, auto v) HWY_ATTR {
      hn::Store(v, d, values + i);
      hn::Store(hn::Max(hn::Load(d, before + i), v), d, strip.maxima + i);
    });
  }
}

// Leaves exponentials in `values`, and the reciprocal of each column's sum in `sums`.
template <class Precision, class Lane>
HWY_NOINLINE void ExponentiateStrip(const Strip<Lane> strip, Background& background) {
  const hn::ScalableTag<Lane> d;
  constexpr int64_t kN = kLanes<decltype(d)>;
  constexpr int64_t kLinesAtOnce = 8;
  int64_t owed = 0;
  for (int64_t first = 0; first < strip.length; first += kLinesAtOnce) {
    const int64_t lines = std::min(kLinesAtOnce, strip.length - first);
    for (int64_t i = 0; i < strip.width; i += kN) {
      const auto largest = hn::Load(d, strip.maxima + i);
      auto part = hn::Zero(d);
      Lane* at = strip.values + first * strip.pitch + i;
      for (int64_t line = 0; line < lines; ++line, at += strip.pitch) {
        const auto v = ExpOfNonPositive<Precision>(d, hn::Sub(hn::Load(d, at), largest));
        hn::Store(v, d, at);
        part = hn::Add(part, v);
      }
      auto lost = hn::Zero(d);
      if (first > 0) {
        lost = hn::Load(d, strip.lost + i);
        AddCompensated(std::exchange(part, hn::Load(d, strip.sums + i)), part, lost);
      }
      if (first + lines == strip.length) part = hn::Div(hn::Set(d, 1), hn::Add(part, lost));
      hn::Store(part, d, strip.sums + i);
      hn::Store(lost, d, strip.lost + i);
      if ((owed += lines * kN) >= Background::kPeriod) {
        owed -= Background::kPeriod;
        background.Step();
      }
    }
  }
}

template <class T, class Lane>
HWY_NOINLINE void WriteStrip(const Strip<Lane> strip, int64_t first, int64_t count,
                             const Matrix to) {
  const hn::ScalableTag<Lane> d;
  for (int64_t line = 0; line < count; ++line) {
    const Lane* values = strip.values + (first + line) * strip.pitch;
    WriteRow(d, to.Row<T>(line), strip.width, [&](int64_t i) HWY_ATTR {
      return hn::Mul(hn::LoadU(d, values + i), hn::LoadU(d, strip.sums + i));
    });
  }
}

// An operand with each softmax row as a column.
inline Matrix AsColumns(const SoftmaxParams& params, SoftmaxParams::Role role, int64_t offset) {
  const SoftmaxParams::Operand& operand = params.operands[role];
  return {operand.data + offset * SizeOf(operand.dtype), operand.dtype, operand.stride,
          params.rows.inner().strides[role]};
}

inline constexpr int64_t kNarrowestStrip = 32;

inline bool SuitsColumns(const SoftmaxParams& params) {
  constexpr int64_t kShortRow = 8;
  const int64_t run = params.rows.inner().length;
  if (!params.plain || run < kShortRow) return false;
  if (params.length < kShortRow) return true;
  return params.length * kNarrowestStrip * int64_t{sizeof(float)} <= kMostKeptBytes &&
         !AsColumns(params, SoftmaxParams::kInput, 0).is_transposed() &&
         params.operands[SoftmaxParams::kInput].stride != 1 &&
         params.operands[SoftmaxParams::kOut].stride != 1;
}

template <class Precision>
void SoftmaxAcrossRows(const Context& context, const SoftmaxParams& params) {
  using Lane = typename Precision::Lane;
  using enum SoftmaxParams::Role;
  constexpr int64_t kN = kLanes<hn::ScalableTag<Lane>>;
  // Strips fit the first-level cache if they can, but lines too narrow waste memory bandwidth.
  constexpr int64_t kSmallStrip = 4096;
  constexpr int64_t kWideLine = 128;
  constexpr int64_t kLinesStaged = 64;

  const int64_t length = params.length;
  const int64_t run = params.rows.inner().length;
  const int64_t widest = std::min(std::max(kSmallStrip / length, kWideLine),
                                  kMostKeptBytes / (length * int64_t{sizeof(Lane)}));
  const int64_t width = std::min(run, RoundUp(CeilDiv(run, CeilDiv(run, widest)), kNarrowestStrip));
  const int64_t strips_per_run = CeilDiv(run, width);
  const int64_t strips = params.rows.count / run * strips_per_run;
  // An odd number of vectors, so that a column's lines do not compete for one cache set.
  const int64_t pitch = (CeilDiv(width, kN) | 1) * kN;
  const bool prefetches = params.rows.count * length >= 65536;

  ScratchLayout scratch;
  const auto maxima = scratch.Add<Lane>(pitch);
  const auto sums = scratch.Add<Lane>(pitch);
  const auto lost = scratch.Add<Lane>(pitch);
  const auto values = scratch.Add<Lane>(length * pitch);
  const auto staging =
      scratch.Add<std::byte>(std::min(length, kLinesStaged) * width * sizeof(Lane));

  struct Place {
    Matrix input;
    Matrix out;
    int64_t width;
  };
  const auto locate = [&](int64_t index) HWY_ATTR {
    const int64_t start = index % strips_per_run * width;
    int64_t offsets[kRoles];
    params.rows.Locate(index / strips_per_run * run + start, offsets);
    return Place{AsColumns(params, kInput, offsets[kInput]), AsColumns(params, kOut, offsets[kOut]),
                 std::min(width, run - start)};
  };

  Team team(context,
            {.items = strips, .item_cost = length * width, .worker_bytes = scratch.bytes()});
  team.Run([&](Worker& worker) HWY_ATTR {
    std::byte* own = worker.scratch();
    worker.ForEachItem([&](int64_t index) HWY_ATTR {
      const Place place = locate(index);
      const Strip<Lane> strip = {values.In(own), pitch,        length,      place.width,
                                 maxima.In(own), sums.In(own), lost.In(own)};
      for (int64_t first = 0; first < length; first += kLinesStaged) {
        const int64_t count = std::min(kLinesStaged, length - first);
        const Matrix from = Gather(place.input.At(first, 0), count, place.width, staging.In(own));
        WithTypeNoWiderThan<Lane>(
            from.dtype, [&]<class T>(T) HWY_ATTR { ReadStrip<T>(from, strip, first, count); });
      }
      Background background;
      if (prefetches) {
        const Place next = locate(std::min(index + 1, strips - 1));
        background.Fetch(next.input, length, next.width);
        if (place.out.data != place.input.data) background.Fetch(place.out, length, place.width);
      }
      ExponentiateStrip<Precision>(strip, background);
      for (int64_t first = 0; first < length; first += kLinesStaged) {
        const int64_t count = std::min(kLinesStaged, length - first);
        const Matrix out = place.out.At(first, 0);
        const Matrix to = DenseStandIn(out, place.width, staging.In(own));
        WithTypeNoWiderThan<Lane>(
            to.dtype, [&]<class T>(T) HWY_ATTR { WriteStrip<T>(strip, first, count, to); });
        Scatter(to, out, count, place.width);
      }
    });
  });
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
