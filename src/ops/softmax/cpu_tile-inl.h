// The loop in which softmax spends its time. It exponentiates one tile into scratch while it writes
// the tile before out of that same scratch, and fetches the tile after. The exponential is bound by
// its latency, so the rest comes almost free. log_softmax keeps the exponents instead.
#if defined(FERRULE_SOFTMAX_CPU_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_SOFTMAX_CPU_TILE_INL_H_
#undef FERRULE_SOFTMAX_CPU_TILE_INL_H_
#else
#define FERRULE_SOFTMAX_CPU_TILE_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/dropout-inl.h"
#include "backends/cpu/streamer-inl.h"
#include "ops/softmax/cpu_statistics-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// Some lines of a tile in an operand. A width of 0 means none.
struct Lines {
  Matrix now;
  Matrix next;  // The same lines of the next tile, to be prefetched.
  int64_t width;
};

template <class Lane>
struct TilePass {
  Lines read;
  Lines written;
  Lane* exponentials;
  int64_t pitch;
  Statistics<Lane> statistics;  // The maxima and sums are of `read`, the factors of `written`.
  Lane* partial_sums;           // Along rows: a vector for each line.
  KeepMask::Lines keep;
  Streamer* streamer;  // Has an earlier tile to send to memory meanwhile. May be null.
};

// A line's share of the statistics: one value along a row, or one a lane across rows.
template <class D, bool kAcross>
class LineStatistics {
 public:
  using Lane = hn::TFromD<D>;

  LineStatistics(const Statistics<Lane>& tile, int64_t line)
      : largest_(hn::Set(D(), tile.maxima[line])), factor_(hn::Set(D(), tile.factors[line])) {}

  HWY_INLINE hn::Vec<D> Largest(int64_t /*i*/) const { return largest_; }
  HWY_INLINE hn::Vec<D> Factor(int64_t /*i*/) const { return factor_; }
  HWY_INLINE void Add(int64_t /*i*/, hn::Vec<D> v) { part_ = hn::Add(part_, v); }
  HWY_INLINE void AddPair(int64_t i, VectorPair<D> pair) { Add(i, hn::Add(pair.low, pair.high)); }
  // Keeps the rounding error of the sum from growing with the line.
  HWY_INLINE void Settle() { AddCompensated(std::exchange(part_, hn::Zero(D())), sum_, lost_); }
  HWY_INLINE void Finish(Lane* sum) { hn::Store(hn::Add(sum_, hn::Add(part_, lost_)), D(), sum); }

 private:
  hn::Vec<D> largest_;
  hn::Vec<D> factor_;
  hn::Vec<D> part_ = hn::Zero(D());
  hn::Vec<D> sum_ = hn::Zero(D());
  hn::Vec<D> lost_ = hn::Zero(D());
};

template <class D>
class LineStatistics<D, true> {
 public:
  using Lane = hn::TFromD<D>;

  LineStatistics(const Statistics<Lane>& tile, int64_t /*line*/) : tile_(tile) {}

  HWY_INLINE hn::Vec<D> Largest(int64_t i) const { return hn::LoadU(D(), tile_.maxima + i); }
  HWY_INLINE hn::Vec<D> Factor(int64_t i) const { return hn::LoadU(D(), tile_.factors + i); }
  HWY_INLINE void Add(int64_t i, hn::Vec<D> v) {
    hn::StoreU(hn::Add(hn::LoadU(D(), tile_.sums + i), v), D(), tile_.sums + i);
  }
  HWY_INLINE void AddPair(int64_t i, VectorPair<D> pair) {
    Add(i, pair.low);
    Add(i + kLanes<D>, pair.high);
  }
  HWY_INLINE void Settle() {}
  HWY_INLINE void Finish(Lane* /*sum*/) {}

 private:
  Statistics<Lane> tile_;
};

// Runs lines [first, end) of the pass.
template <class Precision, bool kAcross, Variant kVariant, class In, class Out>
HWY_NOINLINE void RunTilePass(const TilePass<typename Precision::Lane>& pass, int64_t first,
                              int64_t end) {
  using Lane = typename Precision::Lane;
  using D = hn::ScalableTag<Lane>;
  const D d;
  constexpr int64_t kN = kLanes<D>;
  constexpr int64_t kPair = 2 * kN;
  constexpr bool kLogarithm = kVariant == Variant::kLogarithm;
  constexpr Range kRange = kLogarithm ? Range::kAny : Range::kModerate;
  constexpr int64_t kPeriod = (sizeof(Out) > 2 ? 8 : 16) * kPair;

  const Lines read = pass.read;
  const Lines written = pass.written;
  const Statistics<Lane> tile_statistics = pass.statistics;
  Streamer* const streamer = pass.streamer;
  const int64_t pairs_end = read.width & -kPair;
  const int64_t both_end = std::min(pairs_end, written.width & -kPair);
  for (int64_t line = first; line < end; ++line) {
    const In* in = read.now.Row<const In>(line);
    Out* out = written.now.Row<Out>(line);
    Lane* kept = pass.exponentials + line * pass.pitch;
    const int16_t* keep = pass.keep.first + line * pass.keep.pitch;
    LineStatistics<D, kAcross> statistics(tile_statistics, line);

    // The mask applies before the factor, so that a NaN row is NaN throughout.
    const auto probability = [&](int64_t i) FERRULE_INLINE {
      auto v = hn::LoadU(d, kept + i);
      if constexpr (kVariant == Variant::kDropout) v = ApplyKeepMask(d, v, keep + i);
      return kLogarithm ? hn::Add(v, statistics.Factor(i)) : hn::Mul(v, statistics.Factor(i));
    };
    const auto prefetch = [&](int64_t i) FERRULE_INLINE {
      PrefetchBytes(read.next.Address<Out>(line) + i * sizeof(Out), kPair * sizeof(Out));
      PrefetchBytes(written.next.Address<Out>(line) + i * sizeof(Out), kPair * sizeof(Out));
    };
    const auto exponentiate = [&]<size_t kCount>(int64_t i, hn::Vec<D>(&x)[kCount]) FERRULE_INLINE {
      for (size_t k = 0; k < kCount; ++k) x[k] = hn::Sub(x[k], statistics.Largest(i + k * kN));
      for (size_t k = 0; kLogarithm && k < kCount; ++k) hn::Store(x[k], d, kept + i + k * kN);
      ExpOfNonPositive<Precision>(d, x);
      for (size_t k = 0; !kLogarithm && k < kCount; ++k) hn::Store(x[k], d, kept + i + k * kN);
    };

    // The end of the write goes first, before new exponentials replace those that it needs.
    if (both_end < written.width) WriteRow<kRange>(d, out, both_end, written.width, probability);
    if (read.width == 0) continue;

    int64_t i = 0;
    for (;;) {
      const int64_t stop = std::min(i + kPeriod, pairs_end);
      if (streamer != nullptr) streamer->Step((stop - i) * sizeof(Out));
      for (; i < stop; i += kPair) {
        prefetch(i);
        // Loads go before stores, which they would wait for if the addresses looked alike.
        hn::Vec<D> x[2] = {LoadWide(d, in + i), LoadWide(d, in + i + kN)};
        if (HWY_LIKELY(i < both_end)) {
          StorePair<kRange>(d, {probability(i), probability(i + kN)}, out + i);
        }
        exponentiate(i, x);
        statistics.AddPair(i, {x[0], x[1]});
      }
      if (i == pairs_end) break;
      if constexpr (sizeof(Out) > 2) statistics.Settle();
    }
    if (i < read.width) {
      prefetch(i);
      const auto is_inside = hn::FirstN(d, ((read.width - 1) & (kN - 1)) + 1);
      if (read.width - i > kN) {
        hn::Vec<D> x[2] = {LoadWide(d, in + i), LoadLast(d, in, i + kN, read.width)};
        exponentiate(i, x);
        statistics.AddPair(i, {x[0], hn::IfThenElseZero(is_inside, x[1])});
      } else {
        hn::Vec<D> x[1] = {LoadLast(d, in, i, read.width)};
        exponentiate(i, x);
        statistics.Add(i, hn::IfThenElseZero(is_inside, x[0]));
      }
    }
    statistics.Finish(pass.partial_sums + line * kN);
  }
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
