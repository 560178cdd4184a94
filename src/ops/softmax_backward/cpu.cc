// One pass over the rows gives dx and one addend's gradient. A second addend takes another.
// Few, long rows are cut into segments, whose sums take a pass before that.
#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "backends/cpu/kernel.h"
#include "backends/cpu/row_sums.h"
#include "ops/softmax_backward/softmax_backward.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/softmax_backward/cpu.cc"
#include <hwy/foreach_target.h>

#include "ops/softmax_backward/cpu_columns-inl.h"
#include "ops/softmax_backward/cpu_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

using enum SoftmaxParams::Role;
using Addend = SoftmaxBackwardParams::Addend;

constexpr int64_t kTileElements = 2048;
// Prefetching tensors smaller than this costs more than it gives, unless a sum makes tiles leap.
constexpr size_t kBytesInCache = 8 << 20;

constexpr int64_t kLongRow = 64;  // From here on, a row is written while the next is summed.

template <class T>
class RowPass {
 public:
  RowPass(const Context& context, const SoftmaxParams& lines, const Addend& addend, bool writes_dx)
      : lines_(lines),
        writes_dx_(writes_dx),
        prefetches_(lines.rows.count * lines.length * sizeof(T) > kBytesInCache ||
                    addend.summed.count > 1),
        copies_(addend.data != nullptr && addend.summed.count == 1 &&
                addend.dtype == lines.operands[kOut].dtype),
        addend_(&addend),
        columns_(ColumnsAtOnce(lines, addend)),
        sums_(addend, {&addend_, addend.data != nullptr && !copies_ ? 1U : 0U}, kProbabilities,
              RowsAtOnce(lines, addend.summed.count > 1, columns_), columns_),
        dots_(scratch_.Add<Lane>(RoundUp(sums_.most_rows(), kLanes<Lanes>))),
        partials_(scratch_.Add<Lane>(RoundUp(sums_.most_rows(), kLanes<Lanes>) * kLanes<Lanes>)),
        keep_(scratch_.Add<int16_t>(
            lines.dropout.active ? KeepMask::Room(0, sums_.most_rows(), columns_) : 0)),
        staging_{Staging(kProbabilities), Staging(kOut), Staging(kInput)},
        segment_dots_(sums_.segments() > 1 ? lines.rows.count * sums_.segments() : 0),
        team_(context, sums_.Plan(scratch_, columns_ * (lines.dropout.active ? 2 : 1))) {}

  void Run() {
    if (segment_dots_.empty()) return Pass(Stage::kWhole);
    Pass(Stage::kMeasure);
    for (auto row = segment_dots_.begin(); row != segment_dots_.end(); row += sums_.segments()) {
      *row = std::accumulate(row, row + sums_.segments(), 0.0);
    }
    Pass(Stage::kFinish);
  }

 private:
  using Lane = LaneFor<T>;
  using Lanes = hn::ScalableTag<Lane>;
  enum class Stage : uint8_t { kWhole, kMeasure, kFinish };

  void Pass(Stage stage) {
    auto kernel =
        lines_.queries != 0 ? &RowPass::Visit<Variant::kCausal> : &RowPass::Visit<Variant::kPlain>;
    if (lines_.dropout.active) kernel = &RowPass::Visit<Variant::kDropout>;
    if (lines_.logarithm) kernel = &RowPass::Visit<Variant::kLogarithm>;
    team_.Run([&](Worker& worker) HWY_ATTR {
      std::optional<KeepMask> mask;
      if (lines_.dropout.active) mask.emplace(lines_.dropout);
      const auto visit =
          [&](const RowTile& tile, Lane* sums = nullptr, int64_t pitch = 0)
              HWY_ATTR { (this->*kernel)(stage, tile, sums, pitch, mask, worker.scratch()); };
      worker.ForEachItem([&](int64_t job) HWY_ATTR {
        stage == Stage::kMeasure ? sums_.ForEachTile(job, visit)
                                 : sums_.RunJob(job, team_, worker.scratch(), visit);
      });
    });
    sums_.Merge(team_);
  }

  static int64_t ColumnsAtOnce(const SoftmaxParams& lines, const Addend& addend) {
    const int64_t few = addend.summed.count > 1 ? 64 : 1;
    return lines.length > 16 * kTileElements && lines.rows.count <= few ? 2 * kTileElements
                                                                        : lines.length;
  }

  static int64_t RowsAtOnce(const SoftmaxParams& lines, bool sums, int64_t columns) {
    // With fewer, a transposed operand would be fetched for part of each cache line.
    const bool strided = std::ranges::any_of(
        lines.operands, [](const Operand& operand) { return std::abs(operand.stride) > 2; });
    const bool is_staged = sums || lines.dropout.active ||
                           std::ranges::any_of(lines.operands, [](const Operand& operand) {
                             return operand.data != nullptr && operand.stride != 1;
                           });
    // Only a tile's first and last row are not overlapped with another.
    if (!is_staged && columns >= kLongRow)
      return std::clamp<int64_t>(lines.rows.count / 16,
                                 std::max<int64_t>(kTileElements / columns, 1), 64);
    const int64_t fewest = strided && columns <= 16 * kTileElements ? kCacheLine / sizeof(T) : 1;
    return std::max(kTileElements / std::max<int64_t>(columns, 16), fewest);
  }

  ScratchLayout::Array<std::byte> Staging(int role) {
    const bool is_used = role != kInput || writes_dx_;
    const bool needed = is_used ? lines_.operands[role].stride != 1 : copies_;
    return scratch_.Add<std::byte>(needed ? sums_.most_rows() * columns_ * sizeof(T) : 0);
  }

  Ahead TileAhead(const RowTile& tile) const {
    if (!prefetches_) return {};
    return {tile.ahead[kProbabilities], tile.ahead[kOut], tile.ahead[kInput]};
  }

  // Along a longer row, the processor prefetches well by itself.
  template <Variant kVariant>
  Ahead RowsAhead(const GradientTile<T, kVariant>& rows) const {
    constexpr int64_t kNear = 2048 / sizeof(T);
    if (!prefetches_ || rows.length > 4 * kNear) return {};
    const int64_t count = CeilDiv(kNear, rows.length);
    return {count * rows.y.row_stride, count * rows.g.row_stride, count * rows.dx.row_stride};
  }

  // All of a tile's come first, so that no row waits for its own.
  template <Variant kVariant>
  HWY_INLINE const Lane* FindSums(Stage stage, const RowTile& tile,
                                  const GradientTile<T, kVariant>& rows, std::byte* scratch) {
    Lane* dots = dots_.In(scratch);
    if (stage != Stage::kFinish) {
      rows.SumProducts(partials_.In(scratch));
      SumLines(partials_.In(scratch), tile.rows, dots);
    }
    for (int64_t row = 0; stage != Stage::kWhole && row < tile.rows; ++row) {
      const int64_t number =
          tile.offsets[Addend::kNumber] + row * tile.row_strides[Addend::kNumber];
      double* own = &segment_dots_[number * sums_.segments()];
      if (stage == Stage::kMeasure) own[tile.begin / columns_] = dots[row];
      if (stage == Stage::kFinish) dots[row] = static_cast<Lane>(*own);
    }
    return dots;
  }

  template <Variant kVariant>
  HWY_NOINLINE void Visit(Stage stage, const RowTile& tile, Lane* sums, int64_t sums_pitch,
                          const std::optional<KeepMask>& mask, std::byte* scratch) {
    const int64_t length = tile.length;
    const auto rows_of = [&](int role) { return tile.Of(lines_.operands[role], role); };
    const int64_t first_row = tile.offsets[Addend::kNumber];
    const int64_t row_step = tile.row_strides[Addend::kNumber];
    GradientTile<T, kVariant> rows = {
        .y = Gather(rows_of(kProbabilities), tile.rows, length, staging_[0].In(scratch)),
        .g = Gather(rows_of(kOut), tile.rows, length, staging_[1].In(scratch)),
        .dx = {copies_ ? staging_[2].In(scratch) : nullptr, lines_.operands[kOut].dtype,
               copies_ ? length : 0, 1},
        .rows = tile.rows,
        .length = length};
    if (writes_dx_) rows.dx = DenseStandIn(rows_of(kInput), length, staging_[2].In(scratch));
    if (kVariant == Variant::kDropout && mask) {
      rows.keep = mask->DrawLines(first_row * lines_.length + tile.begin, row_step * lines_.length,
                                  tile.rows, length, keep_.In(scratch));
    } else if (kVariant == Variant::kCausal) {
      const int64_t queries = lines_.queries;
      rows.diagonal = {queries, first_row % queries, row_step % queries,
                       lines_.VisibleColumns(0) - tile.begin};
    }

    if (kVariant != Variant::kDropout && stage == Stage::kWhole && sums == nullptr &&
        length >= kLongRow) {
      if constexpr (kVariant != Variant::kDropout) rows.SumAndWrite(RowsAhead(rows));
    } else {
      const Lane* dots = FindSums(stage, tile, rows, scratch);
      if (stage == Stage::kMeasure) return;
      const auto scale = static_cast<Lane>(lines_.dropout.scale);
      if constexpr (kVariant == Variant::kPlain || kVariant == Variant::kDropout) {
        if (sums != nullptr) rows.AddAndWrite(dots, scale, TileAhead(tile), sums, sums_pitch);
      }
      if (sums == nullptr) rows.Write(dots, scale, TileAhead(tile));
    }
    if (writes_dx_) Scatter(rows.dx, rows_of(kInput), tile.rows, length);
    if (copies_)
      cpu::CopyMatrix(rows.dx, tile.Of(addend_->operand(), Addend::kTarget), tile.rows, length);
  }

  const SoftmaxParams& lines_;
  bool writes_dx_;
  bool prefetches_;
  bool copies_;  // The addend's gradient is dx itself.
  const Addend* addend_;
  int64_t columns_;
  RowSums<kRoles, Lane> sums_;
  ScratchLayout scratch_;
  ScratchLayout::Array<Lane> dots_;
  ScratchLayout::Array<Lane> partials_;
  ScratchLayout::Array<int16_t> keep_;
  ScratchLayout::Array<std::byte> staging_[3];
  std::vector<double> segment_dots_;  // For each row. Once added up, the first has the total.
  Team team_;
};

template <class T>
void RunRows(const Context& context, const SoftmaxBackwardParams& params) {
  // Every pass has its scratch before the first one writes.
  std::optional<RowPass<T>> passes[3];
  bool owes_dx = params.has_rows() && params.lines.operands[kInput].data != nullptr;
  for (int i = 0; i < params.addend_count; ++i) {
    const bool visits_rows = params.addends[i].summed.count > 0;
    passes[i].emplace(context, params.lines, params.addends[i],
                      visits_rows && std::exchange(owes_dx, false));
  }
  const Addend every_row = {.kept = InCacheOrder(Addend::Numbered(params.lines.rows),
                                                 params.lines.operands, params.lines.length),
                            .length = params.lines.length};
  if (owes_dx) passes[2].emplace(context, params.lines, every_row, true);
  for (auto& pass : passes) {
    if (pass) pass->Run();
  }
}

void SoftmaxBackward(const Context& context, const SoftmaxBackwardParams& params) {
  WithFloatingType(params.lines.operands[kOut].dtype, [&]<class T>(T) HWY_ATTR {
    if (!LinesAreColumns(params.lines)) return RunRows<T>(context, params);
    if (params.lines.logarithm)
      return ColumnPass<T, Variant::kLogarithm>(params.lines).Run(context);
    ColumnPass<T, Variant::kPlain>(params.lines).Run(context);
  });
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_CPU_KERNEL(SoftmaxBackward, SoftmaxBackwardParams)
#endif
