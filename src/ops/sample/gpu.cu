// One launch, in which a cluster of blocks takes a row: its largest logit, the cut, and the draw.
#include <algorithm>

#include "backends/gpu/divisor.h"
#include "backends/gpu/index_flag.h"
#include "backends/gpu/kernel.h"
#include "backends/gpu/seed.h"
#include "backends/gpu/team.h"
#include "ops/sample/gpu_select.h"

namespace ferrule::gpu {
namespace {

template <class T>
class SampleKernel {
  using Row = LogitRow<T>;
  using Settings = SampleParams::Settings;

  enum Extreme : uint8_t { kLargest, kAnyNan, kAnyFinite, kExtremes };
  using Extremes = Array<float, kExtremes>;

  // Of some logits: the weight of those above the cut, and how many equal it.
  using Tallies = Scan<uint64_t, 2>;
  using Tally = Tallies::Lines;

 public:
  static constexpr int kMostThreads = 512;
  static constexpr int kBlocksToFit = 1;

  struct Shared {
    Extremes extremes_of_warp[kMostThreads / kLanes];
    Extremes extremes;
    typename Selector<T>::Shared selector;
    Tally tally_of_warp[kMostThreads / kLanes];
    Tally tally;
  };

  SampleKernel(const Context& context, const SampleParams& params)
      : params_(params),
        rows_(params.rows),
        flag_(context),
        grid_(GridFor(params)),
        block_(1, grid_.threads),
        row_blocks_(grid_.cluster_blocks),
        warp_span_(
            RoundUp(CeilDiv<int>(params.vocabulary, grid_.cluster_blocks * grid_.threads / kLanes),
                    Row::kStep)) {}

  Grid grid() const { return grid_; }

  FERRULE_DEVICE void operator()(int64_t block, Shared& shared) const {
    const Division own = row_blocks_.Divide(block);
    const auto rank = static_cast<int>(own.remainder);
    int64_t starts[SampleParams::kRoles];
    rows_.Locate(params_.rows, own.quotient, starts);
    const Settings settings = params_.SettingsAt(starts, [](const Operand& operand, int64_t at) {
      return WithFloatingType(operand.dtype, [&](auto type) {
        return Widen<double>(reinterpret_cast<const decltype(type)*>(operand.data)[at]);
      });
    });
    int64_t* token = reinterpret_cast<int64_t*>(params_.operands[SampleParams::kOut].data) +
                     starts[SampleParams::kOut];
    const int warp = (rank * grid_.threads + threadIdx.x) / kLanes;
    const Row row(params_, starts[SampleParams::kLogits], warp * warp_span_, warp_span_);

    const Extremes of_thread = Survey(row);
    const Extremes of_row = OverCluster(of_thread, shared);
    const bool valid =
        settings.TemperatureIsValid() && settings.TopKIsValid() && settings.TopPIsValid();
    if (valid && of_row[kAnyNan] == 0 && of_row[kAnyFinite] != 0) {
      const Weighing weighing = {of_row[kLargest], settings.Gain()};
      Selector<T> selector(row, of_thread[kLargest], grid_, shared.selector);
      const Kept kept(FindCut(settings, weighing, selector), weighing);
      Tally tally = {};
      if (of_thread[kLargest] >= kept.cut.value)
        row.ForEachOwn([&](float logit) { kept.Count(logit, tally); });
      const Tallies warps = ScanWarps(tally, rank, shared);
      const uint64_t point = params_.Draw(settings, own.quotient, kept.WeightOf(warps.total));
      Tally through = warps.before;
      through += shared.tally_of_warp[threadIdx.x / kLanes];
      if (kept.Covers(warps.before, through, point)) Find(row, kept, warps.before, point, token);
    } else if (rank == 0 && threadIdx.x == 0) {
      flag_.Raise(valid ? IndexFlag::kLogits : IndexFlag::kSettings, own.quotient);
      *token = 0;  // An embedding may be looked up before the error is seen.
    }
    ClusterBarrier(grid_.cluster_blocks);  // A block must not end while others read it.
  }

 private:
  // The kept logits' weights, laid out by index.
  struct Kept {
    FERRULE_DEVICE Kept(Cut chosen, const Weighing& measure)
        : cut(chosen), weighing(measure), each_tie(measure(chosen.value)) {}

    FERRULE_DEVICE void Count(float logit, Tally& tally) const {
      if (logit > cut.value) tally[0] += weighing(logit);
      if (logit == cut.value) ++tally[1];
    }

    // For a tally from the start of the row.
    FERRULE_DEVICE uint64_t WeightOf(const Tally& tally) const {
      return tally[0] + Min<uint64_t>(tally[1], cut.ties) * each_tie;
    }

    FERRULE_DEVICE bool Covers(const Tally& before, const Tally& through, uint64_t point) const {
      return WeightOf(before) <= point && point < WeightOf(through);
    }

    Cut cut;
    Weighing weighing;
    uint64_t each_tie;
  };

  static Grid GridFor(const SampleParams& params) {
    constexpr int64_t kLogitsEach = 32;
    const int64_t threads = CeilDiv(params.vocabulary, kLogitsEach);
    const int blocks = std::min(1 << CeilLog2(CeilDiv<int64_t>(threads, kMostThreads)),
                                MostClusterBlocks<SampleKernel>());
    const int64_t all_blocks = params.rows.count * blocks;
    // With more blocks than multiprocessors, one should be working while another waits.
    const int most = all_blocks > 128 ? kMostThreads / 2 : kMostThreads;
    const int least = 2 * kLanes;  // Teams of one warp would share a block.
    const int each = std::clamp<int64_t>(CeilDiv<int64_t>(threads, blocks), least, most);
    return {all_blocks, RoundUp(each, kLanes), blocks};
  }

  FERRULE_DEVICE static Extremes Survey(const Row& row) {
    float largest = -INFINITY;
    bool any_nan = false;
    bool any_finite = false;
    row.ForEachOwn([&](float logit) {
      largest = Max(largest, logit);
      any_nan |= logit != logit;  // NOLINT(misc-redundant-expression)
      any_finite |= IsFinite(logit);
    });
    return {{largest, static_cast<float>(any_nan), static_cast<float>(any_finite)}};
  }

  FERRULE_DEVICE Extremes OverCluster(const Extremes& own, Shared& shared) const {
    Extremes all = block_.Reduce<Maximum>(own, shared.extremes_of_warp);
    if (threadIdx.x == 0) shared.extremes = all;
    ClusterBarrier(grid_.cluster_blocks);
    for (int block = 0; block < grid_.cluster_blocks; ++block) {
      const Extremes other = ReadInBlock(shared.extremes, block, grid_.cluster_blocks);
#pragma unroll
      for (int i = 0; i < kExtremes; ++i) all[i] = Max(all[i], other[i]);
    }
    return all;
  }

  FERRULE_DEVICE Cut FindCut(const Settings& settings, const Weighing& weighing,
                             Selector<T>& selector) const {
    if (settings.temperature == 0 || settings.top_k == 1) return {weighing.largest, 1};
    Cut cut = {-INFINITY, 0};
    if (settings.top_k > 0 && settings.top_k < params_.vocabulary) {
      const auto k = static_cast<uint64_t>(settings.top_k);
      cut = selector.Select(cut, Counting(), [&](uint64_t total) { return Min(k, total); });
    }
    if (settings.top_p == 1) return cut;
    return selector.Select(cut, weighing, [&](uint64_t total) { return settings.ShareOf(total); });
  }

  // The tally of the row before the calling warp, and of all of it. Leaves each warp's own.
  FERRULE_DEVICE Tallies ScanWarps(const Tally& own, int rank, Shared& shared) const {
    const Tally of_warp = block_.ReduceInWarp<Sum>(own);
    const Tallies in_block = Tallies::OfWarps(of_warp, grid_.threads, shared.tally_of_warp);
    if (threadIdx.x == 0) shared.tally = in_block.total;
    const int blocks = grid_.cluster_blocks;
    ClusterBarrier(blocks);
    Tallies scan = Tallies::OfParts(
        blocks, rank, [&](int block) { return ReadInBlock(shared.tally, block, blocks); });
    scan.before += in_block.before;
    return scan;
  }

  // For the warp whose logits cover the point.
  FERRULE_DEVICE static void Find(const Row& row, const Kept& kept, Tally before, uint64_t point,
                                  int64_t* token) {
#pragma unroll 1
    for (int index = row.first(); kept.WeightOf(before) <= point; index += Row::kStep) {
      const auto logits = row.template Load<1>(index);
      Tally own = {};
#pragma unroll
      for (int i = 0; i < Row::kWidth; ++i) kept.Count(logits[i], own);
      const Tallies lanes = Tallies::OfWarp(own);
      Tally through = before;
      through += lanes.before;
      before += lanes.total;
      if (kept.WeightOf(before) <= point) continue;
#pragma unroll
      for (int i = 0; i < Row::kWidth; ++i) {
        const Tally previous = through;
        kept.Count(logits[i], through);
        if (kept.Covers(previous, through, point)) *token = Row::OwnIndex(index) + i;
      }
    }
  }

  SampleParams params_;
  RowFinder<SampleParams::kRoles> rows_;
  IndexFlag flag_;
  Grid grid_;
  Teams block_;
  Divisor row_blocks_;
  int warp_span_;
};

void Sample(const Context& context, const SampleParams& params) {
  const ReplaySafeSeed seed(context, params.fresh, params.given.seed);
  SampleParams seeded = params;
  if (params.fresh)
    seeded.operands[SampleParams::kSeed] = {reinterpret_cast<std::byte*>(seed.address()),
                                            FERRULE_I64};
  WithDataType(params.operands[SampleParams::kLogits].dtype, [&](auto type) {
    const SampleKernel<decltype(type)> kernel(context, seeded);
    Launch(context, kernel.grid(), kernel);
  });
}

const Offered<SampleParams, Sample> kOffered;

}  // namespace
}  // namespace ferrule::gpu
