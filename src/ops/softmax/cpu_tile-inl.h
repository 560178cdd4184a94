// The three passes of softmax over a tile of rows that fits the first-level cache: read,
// exponentiate, write. They meet in f32 (or f64), so each is compiled once a type, not once for
// each combination of types.
#if defined(FERRULE_SOFTMAX_CPU_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_SOFTMAX_CPU_TILE_INL_H_
#undef FERRULE_SOFTMAX_CPU_TILE_INL_H_
#else
#define FERRULE_SOFTMAX_CPU_TILE_INL_H_
#endif

#include <algorithm>
#include <limits>

#include "backends/cpu/copy.h"
#include "backends/cpu/dropout-inl.h"
#include "backends/cpu/exp-inl.h"
#include "backends/cpu/traffic-inl.h"
#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

template <class Lane>
struct Tile {
  Lane* values;  // Rows are aligned, and padded to whole vectors.
  int64_t pitch;
  int64_t rows;
  int64_t columns;
  const int32_t* visible;  // For each row, how many columns take part. The others become 0.
};

// What the exponential pass does for the passes around it.
struct Background {
  // It takes a step for each so many elements.
  static constexpr int64_t kPeriod = 128;

  HWY_INLINE void Step() {
    for (int i = 0; i < fetching; ++i) prefetchers[i].Step(kPeriod);
    if (stream_step != 0) streamer.Step(stream_step);
  }

  void Fetch(const Matrix& tile, int64_t rows, int64_t columns) {
    prefetchers[fetching++].Start(tile, rows, columns);
  }

  Prefetcher prefetchers[4];
  int fetching = 0;
  Streamer streamer;
  int64_t stream_step = 0;
};

// Sets the tile to `from`, or adds `from` to it, and finds each row's maximum. That is never below
// the lowest finite value, so a row of -inf has exponentials of 0 rather than NaN.
template <bool kAdd, class T, class Lane>
HWY_NOINLINE void ReadTile(const Matrix from, const Tile<Lane> tile, Lane* maxima) {
  const hn::ScalableTag<Lane> d;
  const auto padding = hn::Set(d, -std::numeric_limits<Lane>::infinity());
  for (int64_t row = 0; row < tile.rows; ++row) {
    Lane* values = tile.values + row * tile.pitch;
    auto largest = hn::Set(d, std::numeric_limits<Lane>::lowest());
    auto other_largest = largest;
    ReadRow(d, from.Row<const T>(row), tile.visible[row], padding, [&](int64_t i, auto v) HWY_ATTR {
      if constexpr (kAdd) v = hn::Add(hn::Load(d, values + i), v);
      hn::Store(v, d, values + i);
      other_largest = std::exchange(largest, hn::Max(other_largest, v));
    });
    maxima[row] = hn::ReduceMax(d, hn::Max(largest, other_largest));
  }
}

// Replaces each value with exp(value - its row's maximum), and sums each row.
template <class Precision, class Lane>
HWY_NOINLINE void ExponentiateTile(const Tile<Lane> tile, const Lane* maxima, Lane* sums,
                                   Background& background) {
  const hn::ScalableTag<Lane> d;
  constexpr int64_t kN = kLanes<decltype(d)>;
  int64_t owed = 0;
  for (int64_t row = 0; row < tile.rows; ++row) {
    Lane* values = tile.values + row * tile.pitch;
    const int64_t count = tile.visible[row];
    const auto largest = hn::Set(d, maxima[row]);
    const auto exponentiate = [&](int64_t i) HWY_ATTR {
      const auto v = ExpOfNonPositive<Precision>(d, hn::Sub(hn::Load(d, values + i), largest));
      hn::Store(v, d, values + i);
      return v;
    };
    auto sum = hn::Zero(d);
    auto lost = hn::Zero(d);
    int64_t i = 0;
    for (; i + Background::kPeriod <= count; i += Background::kPeriod) {
      background.Step();
      auto part = hn::Zero(d);
      HWY_UNROLL(2)
      for (int64_t j = i; j < i + Background::kPeriod; j += 2 * kN) {
        part = hn::Add(part, hn::Add(exponentiate(j), exponentiate(j + kN)));
      }
      AddCompensated(part, sum, lost);
    }
    owed += count - i;
    for (; i < count; i += kN) lost = hn::Add(lost, exponentiate(i));
    sums[row] = hn::ReduceSum(d, hn::Add(sum, lost));
    if (owed >= Background::kPeriod) {
      owed -= Background::kPeriod;
      background.Step();
    }
  }
}

struct KeptElements {
  const int16_t* mask;  // Null means all.
  int64_t pitch;
};

// Writes each row times its factor. The mask applies first, so a NaN row is NaN throughout.
template <bool kDropout, class T, class Lane>
HWY_NOINLINE void WriteTile(const Tile<Lane> tile, const Lane* factors, const KeptElements kept,
                            const Matrix to) {
  const hn::ScalableTag<Lane> d;
  for (int64_t row = 0; row < tile.rows; ++row) {
    const Lane* values = tile.values + row * tile.pitch;
    const int64_t count = tile.visible[row];
    const auto factor = hn::Set(d, factors[row]);
    T* out = to.Row<T>(row);
    WriteRow(d, out, count, [&](int64_t i) HWY_ATTR {
      auto v = hn::LoadU(d, values + i);
      if constexpr (kDropout) v = ApplyKeepMask(d, v, kept.mask + row * kept.pitch + i);
      return hn::Mul(v, factor);
    });
    if (count < tile.columns) hwy::ZeroBytes(out + count, (tile.columns - count) * sizeof(T));
  }
}

// Like WithFloatingType, but compiles no case that narrows on the way in.
template <class Lane, class Visit>
HWY_INLINE void WithTypeNoWiderThan(DType dtype, const Visit& visit) {
  if constexpr (std::is_same_v<Lane, double>) {
    WithFloatingType(dtype, visit);
  } else {
    WithDataType(dtype, visit);
  }
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
