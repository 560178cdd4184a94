// A tile's rows are all measured before any is written, so that no row waits for its square root.
// Few, long rows are cut into segments, which one pass measures and another writes.
#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "backends/cpu/kernel.h"
#include "backends/cpu/row_sums.h"
#include "ops/norm/norm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/norm/cpu.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/widen-inl.h"
#include "ops/norm/cpu_short_rows-inl.h"
#include "ops/norm/cpu_writes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

using enum NormParams::Role;

using Sums = NormBackwardParams::Sums;

constexpr int64_t kTileElements = 4096;
constexpr int64_t kSegmentLength = 2048;

bool IsShort(const NormParams& params) { return params.length > 0 && params.length <= kFloats / 2; }

// Whole rows cost each thread a wide copy of the weight, and for the gradient also wide sums.
bool IsSegmented(const NormParams& params) {
  const bool is_gradient = params.operands[kGradOut].data != nullptr;
  const int64_t few = is_gradient ? 64 : std::min<int64_t>(params.length / kTileElements, 64);
  return params.length > 4 * kSegmentLength && params.rows.count <= few;
}

// A worker's scratch, and the way between a tile's operands and its dense rows.
class NormTiles {
 public:
  enum class Stage : uint8_t { kWhole, kMeasure, kFinish };

  NormTiles(const NormParams& params, int64_t fewest_rows)
      : params_(params),
        columns_(IsSegmented(params) ? kSegmentLength : params.length),
        segments_(IsSegmented(params) ? CeilDiv(params.length, kSegmentLength) : 0),
        pitch_(RoundUp(columns_, kSumsMultiple)),
        most_rows_(RowsAtOnce(fewest_rows)),
        affine_(layout_.Add<float>(2 * pitch_)),
        moments_(params.rows.count * segments_) {
    for (int role = 0; role < kRoles; ++role) {
      const bool strided =
          params.operands[role].data != nullptr && params.operands[role].stride != 1;
      staging_[role] = layout_.Add<std::byte>(strided ? most_rows_ * pitch_ * sizeof(float) : 0);
    }
  }

  ScratchLayout& layout() { return layout_; }
  int64_t most_rows() const { return most_rows_; }
  int64_t most_columns() const { return columns_; }

  // Before a worker's first tile of the columns from `begin` on.
  void HoldWeightAndBias(int64_t begin, std::byte* scratch) const {
    HoldColumns(params_.weight, begin, 1, affine_.In(scratch));
    if (params_.centres) HoldColumns(params_.bias, begin, 0, affine_.In(scratch) + pitch_);
  }

  // For the gradient, `sums` has the weight's and then the bias's.
  template <class T, bool kCentres, bool kBackward>
  HWY_NOINLINE void Run(Stage stage, const RowTile& place, float* sums, std::byte* scratch) {
    const int64_t length = place.length;
    const auto rows_of = [&](int role) { return place.Of(params_.operands[role], role); };
    const auto gather = [&](int role) {
      return Gather(rows_of(role), place.rows, length, staging_[role].In(scratch));
    };
    NormTile tile = {
        .x = gather(kX),
        .g = kBackward ? gather(kGradOut) : Matrix{.dtype = FERRULE_F32},
        .out = DenseStandIn(rows_of(kOut), length, staging_[kOut].In(scratch)),
        .weight = affine_.In(scratch),
        .rows = place.rows,
        .length = length,
        .share = stage == Stage::kWhole ? params_.share : 1 / static_cast<float>(length)};
    const auto write = [&](const NormFactors& rows) FERRULE_INLINE {
      if constexpr (kBackward) {
        (rows.shifted
             ? WriteGradients<true, T, kCentres>
             : WriteGradients<false, T, kCentres>)(tile, rows, sums, sums + pitch_, place.ahead);
      } else {
        (rows.shifted
             ? WriteNormalised<true, T, kCentres>
             : WriteNormalised<false, T, kCentres>)(tile, rows, tile.weight + pitch_, place.ahead);
      }
      Scatter(tile.out, rows_of(kOut), place.rows, length);
    };
    if (stage == Stage::kFinish) return write(FactorsOf(place));

    if (!kCentres && !kBackward && params_.adds) {
      gather(kOut);
      AddOutToX<T>(tile, place.ahead[kOut]);
      Scatter(tile.x, rows_of(kX), place.rows, length);
    }
    if (stage == Stage::kMeasure) tile.out = tile.x.At(0, length);  // Which is only prefetched.
    const NormStatistics<T, kCentres, kBackward> rows(params_, tile);
    if (stage == Stage::kWhole) return write(rows);
    for (int64_t row = 0; row < place.rows; ++row) {
      moments_[FirstSegment(place, row) + place.begin / columns_] = rows.MomentsOf(row, length);
    }
  }

  // Between the two passes. It leaves each row's total in its first segment.
  void MergeSegments() {
    for (auto row = moments_.begin(); row != moments_.end(); row += segments_) {
      *row = std::accumulate(row + 1, row + segments_, *row);
    }
  }

  template <bool kBackward>
  auto Kernel() const {
    decltype(&NormTiles::Run<float, true, true>) kernel = nullptr;
    WithDataType(params_.operands[kX].dtype, [&]<class T>(T) HWY_ATTR {
      kernel = params_.centres ? &NormTiles::Run<T, true, kBackward>
                               : &NormTiles::Run<T, false, kBackward>;
    });
    return kernel;
  }

 private:
  int64_t RowsAtOnce(int64_t fewest) const {
    // With fewer, a transposed x would be fetched for part of each cache line.
    const Operand& x = params_.operands[kX];
    if (std::abs(x.stride) > 2 && pitch_ <= 8 * kTileElements)
      fewest = kCacheLine / SizeOf(x.dtype);
    return std::min(std::clamp(kTileElements / pitch_, fewest, kMostNormRows),
                    std::max<int64_t>(params_.rows.count, 1));
  }

  int64_t FirstSegment(const RowTile& place, int64_t row) const {
    return (place.offsets[Sums::kNumber] + row * place.row_strides[Sums::kNumber]) * segments_;
  }

  HWY_NOINLINE NormFactors FactorsOf(const RowTile& place) const {
    NormFactors factors;
    factors.shifted = true;
    for (int64_t row = 0; row < place.rows; ++row)
      factors.Take(row, moments_[FirstSegment(place, row)], params_.eps);
    return factors;
  }

  void HoldColumns(const Operand& operand, int64_t begin, float if_absent, float* to) const {
    if (operand.data == nullptr) return void(std::fill_n(to, pitch_, if_absent));
    WidenRow(RowOf(operand, begin * operand.stride), std::min(columns_, params_.length - begin),
             to);
  }

  const NormParams& params_;
  int64_t columns_;
  int64_t segments_;  // 0 if rows are whole.
  int64_t pitch_;
  int64_t most_rows_;
  ScratchLayout layout_;
  ScratchLayout::Array<float> affine_;  // The weight, and then the bias.
  ScratchLayout::Array<std::byte> staging_[kRoles];
  std::vector<Moments> moments_;
};

using enum NormTiles::Stage;

// Visits every row for each of the targets' sums, of which there may be none.
template <bool kBackward>
void RunWithSums(const Context& context, const NormParams& params,
                 std::span<const Sums* const> targets) {
  NormTiles tiles(params, /*fewest_rows=*/4);  // They share each load of the weight and sums.
  const Sums rows = {
      .summed = InCacheOrder(Sums::Numbered(params.rows), params.operands, params.length),
      .length = params.length};
  RowSums<kRoles, float> sums(rows, targets, kX, tiles.most_rows(), tiles.most_columns());
  Team team(context,
            sums.Plan(tiles.layout(), tiles.most_columns() * (kBackward ? 2 : 1) / 3 + 16));
  const auto kernel = tiles.Kernel<kBackward>();
  const auto pass = [&](NormTiles::Stage stage) HWY_ATTR {
    team.Run([&](Worker& worker) HWY_ATTR {
      int64_t held = -1;
      const auto visit = [&](const RowTile& tile, float* into = nullptr, int64_t /*pitch*/ = 0)
                             HWY_ATTR {
                               const bool needs_weight = kBackward || stage != kMeasure;
                               if (needs_weight && std::exchange(held, tile.begin) != tile.begin)
                                 tiles.HoldWeightAndBias(tile.begin, worker.scratch());
                               (tiles.*kernel)(stage, tile, into, worker.scratch());
                             };
      worker.ForEachItem([&](int64_t job) HWY_ATTR {
        stage == kMeasure ? sums.ForEachTile(job, visit)
                          : sums.RunJob(job, team, worker.scratch(), visit);
      });
    });
  };
  if (IsSegmented(params)) {
    pass(kMeasure);
    tiles.MergeSegments();
  }
  pass(IsSegmented(params) ? kFinish : kWhole);
  sums.Merge(team);
}

void RunBlocks(const Context& context, const NormParams& params, const Rows<kRoles>& rows) {
  NormTiles tiles(params, /*fewest_rows=*/1);
  const RowBlocks<kRoles> blocks(rows, tiles.most_rows());
  const int64_t* row_strides = rows.inner().strides;
  Team team(context, {.items = blocks.count(),
                      .item_cost = blocks.most_rows() * (params.length / 3 + 8),
                      .worker_bytes = tiles.layout().bytes()});
  const auto kernel = tiles.Kernel<false>();
  team.Run([&](Worker& worker) HWY_ATTR {
    tiles.HoldWeightAndBias(0, worker.scratch());
    worker.ForEachItem([&](int64_t index) HWY_ATTR {
      const auto block = blocks[index];
      const int64_t ahead[kRoles] = {block.rows * row_strides[kX], block.rows * row_strides[kOut]};
      (tiles.*kernel)(kWhole, {block.rows, 0, params.length, block.offsets, row_strides, ahead},
                      nullptr, worker.scratch());
    });
  });
}

void Norm(const Context& context, const NormParams& params) {
  if (IsShort(params)) return NormaliseShortRows(context, params);
  if (IsSegmented(params)) return RunWithSums<false>(context, params, {});
  if (params.rows.rank == 1) return RunBlocks(context, params, params.rows);
  RunBlocks(context, params, InCacheOrder(params.rows, params.operands, params.length));
}

void NormBackward(const Context& context, const NormBackwardParams& params) {
  if (IsShort(params.norm)) return DifferentiateShortRows(context, params);
  // The kernel makes these sums whether or not they are wanted, as they cost little.
  const Sums* targets[] = {&params.grad_weight, &params.grad_bias};
  RunWithSums<true>(context, params.norm, {targets, params.norm.centres ? 2U : 1U});
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_CPU_KERNEL(Norm, NormParams)
FERRULE_CPU_KERNEL(NormBackward, NormBackwardParams)
#endif
