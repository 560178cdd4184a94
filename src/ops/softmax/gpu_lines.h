// How many threads and blocks share a line, in softmax and in its gradient. The number of lines
// plays no part, so a row's bits do not depend on its batch.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/gpu/cluster.h"
#include "backends/gpu/divisor.h"
#include "backends/gpu/runtime.h"
#include "backends/gpu/team.h"
#include "ops/softmax/gpu_statistics.h"
#include "ops/softmax/gpu_tiles.h"

namespace ferrule::gpu {

enum class Stage : uint8_t {
  kWhole,    // A team has all of its lines.
  kCluster,  // A cluster's blocks have a segment each, and read each other's statistics.
  kMeasure,  // Without a cluster that holds a line, one launch writes each segment's statistics,
  kFinish,   // and after they are merged, another loads the segments again.
};

// The base of a kernel whose teams hold their elements in registers, from load to store.
template <class TileType>
struct LinesKernel {
  using Tile = TileType;
  using Number = typename Tile::Number;
  static constexpr int kMostThreads = Tile::kMostThreads;
  using Lines = Array<Number, Tile::kLines>;
  using Totals = Statistics<Number, Tile::kLines>;

  struct Shared {
    Lines maxima[kMostThreads / kLanes * Tile::kMostAcross];
    Lines sums[kMostThreads / kLanes * Tile::kMostAcross];
    Totals published[Tile::kMostAcross];  // This block's segment's.
  };

  FERRULE_DEVICE Seat SeatIn(int64_t block) const {
    const Division place = segments.Divide(teams.Index(block));
    return {place.quotient, place.remainder * teams.along() * Tile::kPacks + teams.Along(),
            teams.along(), teams.Across(), place.quotient < plan.tiles};
  }

  // Where the calling thread is to put its segment's statistics, if it is the one to.
  FERRULE_DEVICE Totals* ToPublish(Shared& shared) const {
    return stage != Stage::kWhole && teams.Along() == 0 ? &shared.published[teams.Across()]
                                                        : nullptr;
  }

  FERRULE_DEVICE void EndMeasuring(int64_t block, Shared& shared) const {
    if (const Totals* own = ToPublish(shared))
      parts[block * teams.across() + teams.Across()] = *own;
  }

  FERRULE_DEVICE const Totals& Merged(const Seat& seat) const {
    return totals[seat.tile * teams.across() + teams.Across()];
  }

  template <class Cluster = Vendor>
  FERRULE_DEVICE Totals MergeCluster(const Shared& shared) const {
    const Totals* own = &shared.published[teams.Across()];
    Cluster::ClusterBarrier();
    const Totals total = MergeSegments<Number, Tile::kLines>(
        teams.AlongInWarp(), teams.along_in_warp(), segments.value(),
        [&](int64_t block) { return Cluster::InClusterBlock(own, static_cast<int>(block)); },
        [&](auto op, const Lines& lines) { return teams.ReduceInWarp<decltype(op)>(lines); });
    Cluster::ClusterBarrier();  // A block must not end while others read it.
    return total;
  }

  SoftmaxParams params;
  RowFinder<SoftmaxParams::kRoles> rows;
  typename Tile::Plan plan;
  Teams teams;
  Divisor segments;
  Stage stage;
  Totals* parts;   // For each block, and then for each thread across.
  Totals* totals;  // For each tile, likewise.
};

template <class Kernel>
LinesKernel<typename Kernel::Tile> ShareLines(const SoftmaxParams& params) {
  // While one block reduces, another on the same multiprocessor should be loading.
  constexpr int kMostThreadsPreferred = 512;
  constexpr int kSegmentThreads = 256;
  const typename Kernel::Tile::Plan plan(params);
  const auto along = CeilDiv<int64_t>(plan.steps, Kernel::Tile::kPacks);
  const int64_t threads = along * plan.across;
  const auto split = [&](Stage stage, int64_t segments) -> LinesKernel<typename Kernel::Tile> {
    return {params,
            RowFinder(params.rows),
            plan,
            Teams(plan.across, CeilDiv(along, segments)),
            Divisor(segments),
            stage};
  };

  if (threads <= kMostThreadsPreferred) return split(Stage::kWhole, 1);
  const auto segments = CeilDiv<int64_t>(threads, kSegmentThreads);
  const int64_t most = MostClusterBlocks<Kernel>();
  if (most > 1 && threads <= most * Kernel::kMostThreads)
    return split(Stage::kCluster, std::min(segments, most));
  return threads <= Kernel::kMostThreads ? split(Stage::kWhole, 1)
                                         : split(Stage::kMeasure, segments);
}

template <class Kernel>
void LaunchLines(const Context& context, Kernel kernel) {
  const int64_t tiles = kernel.plan.tiles;
  const int across = kernel.plan.across;
  const int64_t segments = kernel.segments.value();
  Grid grid = kernel.teams.GridOf(tiles * segments);
  if (kernel.stage == Stage::kCluster) grid.cluster_blocks = static_cast<int>(segments);
  if (kernel.stage != Stage::kMeasure) return Launch(context, grid, kernel);

  using Totals = typename Kernel::Totals;
  using Merge = MergeKernel<typename Kernel::Number, Kernel::Tile::kLines>;
  const Scratch scratch(context, tiles * across * (segments + 1) * sizeof(Totals));
  kernel.totals = scratch.As<Totals>();
  kernel.parts = kernel.totals + tiles * across;
  Launch(context, grid, kernel);
  const Teams mergers(across, Merge::kMostThreads / across);
  Launch(context, mergers.GridOf(tiles), Merge{{}, mergers, segments, kernel.parts, kernel.totals});
  kernel.stage = Stage::kFinish;
  Launch(context, grid, kernel);
}

}  // namespace ferrule::gpu
