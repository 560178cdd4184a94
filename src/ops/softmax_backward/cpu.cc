// One pass over the rows gives dx and one addend's gradient. A second addend takes another.
#include <algorithm>
#include <array>
#include <optional>

#include <utility>

#include "backends/cpu/kernel.h"
#include "backends/cpu/row_sums.h"
#include "ops/softmax_backward/softmax_backward.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/softmax_backward/cpu.cc"
#include <hwy/foreach_target.h>

#include "ops/softmax_backward/cpu_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

using enum SoftmaxParams::Role;
using Addend = SoftmaxBackwardParams::Addend;

constexpr int64_t kTileElements = 2048;
// Prefetching tensors smaller than this costs more than it gives, unless a sum makes tiles leap.
constexpr size_t kBytesInCache = 8 << 20;

template <class T>
class RowPass {
 public:
  RowPass(const Context& context, const SoftmaxParams& lines, const Addend& addend, bool writes_dx)
      : lines_(lines),
        writes_dx_(writes_dx),
        prefetches_(lines.rows.count * lines.length * sizeof(T) > kBytesInCache ||
                    addend.summed.count > 1),
        addend_(&addend),
        sums_(addend, {&addend_, addend.data != nullptr ? 1U : 0U}, kProbabilities,
              RowsAtOnce(lines)),
        dots_(scratch_.Add<Lane>(RoundUp(sums_.most_rows(), kLanes<Lanes>))),
        partials_(scratch_.Add<Lane>(RoundUp(sums_.most_rows(), kLanes<Lanes>) * kLanes<Lanes>)),
        keep_(scratch_.Add<int16_t>(
            lines.dropout.active ? KeepMask::Room(0, sums_.most_rows(), lines.length) : 0)),
        staging_{Staging(kProbabilities), Staging(kOut), Staging(kInput)},
        team_(context, sums_.Plan(scratch_, lines.length * (lines.dropout.active ? 2 : 1))) {}

  void Run() {
    team_.Run([&](Worker& worker) HWY_ATTR {
      std::optional<KeepMask> mask;
      if (lines_.dropout.active) mask.emplace(lines_.dropout);
      const auto visit = [&](const RowTile& tile, Lane* sums, int64_t pitch) HWY_ATTR {
        if (mask) return Visit<true>(tile, sums, pitch, &*mask, worker.scratch());
        Visit<false>(tile, sums, pitch, nullptr, worker.scratch());
      };
      worker.ForEachItem([&](int64_t job)
                             HWY_ATTR { sums_.RunJob(job, team_, worker.scratch(), visit); });
    });
    sums_.Merge(team_);
  }

 private:
  using Lane = LaneFor<T>;
  using Lanes = hn::ScalableTag<Lane>;

  static int64_t RowsAtOnce(const SoftmaxParams& lines) {
    // With fewer, a transposed operand would be fetched for part of each cache line.
    const bool transposed =
        std::ranges::any_of(std::array{kProbabilities, kOut, kInput}, [&](int role) {
          return Matrix{.dtype = lines.operands[role].dtype,
                        .row_stride = lines.rows.inner().strides[role],
                        .stride = lines.operands[role].stride}
              .is_transposed();
        });
    const int64_t fewest =
        transposed && lines.length <= 16 * kTileElements ? kCacheLine / sizeof(T) : 1;
    return std::max(kTileElements / std::max<int64_t>(lines.length, 16), fewest);
  }

  ScratchLayout::Array<std::byte> Staging(int role) {
    const Operand& operand = lines_.operands[role];
    const bool needed = operand.data != nullptr && operand.stride != 1;
    return scratch_.Add<std::byte>(needed ? sums_.most_rows() * lines_.length * sizeof(T) : 0);
  }

  template <bool kDrops>
  HWY_NOINLINE void Visit(const RowTile& tile, Lane* sums, int64_t sums_pitch, const KeepMask* mask,
                          std::byte* scratch) const {
    const int64_t length = lines_.length;
    const auto rows_of = [&](int role) { return tile.Of(lines_.operands, role); };
    const Matrix y = Gather(rows_of(kProbabilities), tile.rows, length, staging_[0].In(scratch));
    const Matrix g = Gather(rows_of(kOut), tile.rows, length, staging_[1].In(scratch));
    const int64_t first_row = tile.offsets[Addend::kNumber];
    const int64_t row_step = tile.row_strides[Addend::kNumber];
    KeepMask::Lines keep = {};
    if (kDrops) {
      keep = mask->DrawLines(first_row * length, row_step * length, tile.rows, length,
                             keep_.In(scratch));
    }
    const Matrix dx = writes_dx_ ? DenseStandIn(rows_of(kInput), length, staging_[2].In(scratch))
                                 : Matrix{.dtype = y.dtype};
    const GradientTile<T, kDrops> rows = {y, g, dx, keep, tile.rows, length};
    const auto scale = static_cast<Lane>(lines_.dropout.scale);
    const Ahead ahead =
        prefetches_ ? Ahead{tile.ahead[kProbabilities], tile.ahead[kOut], tile.ahead[kInput]}
                    : Ahead{};

    // All sums come first, so that no row waits for its own.
    Lane* dots = dots_.In(scratch);
    Lane* partials = partials_.In(scratch);
    if (!kDrops && lines_.queries != 0) {
      const auto visible = [&](int64_t row) {
        const int64_t query = (first_row + row * row_step) % lines_.queries;
        return rows.Part(row, std::max<int64_t>(lines_.VisibleColumns(query), 0));
      };
      for (int64_t row = 0; row < tile.rows; ++row)
        visible(row).SumProducts(partials + row * kLanes<Lanes>);
      SumLines(partials, tile.rows, dots);
      for (int64_t row = 0; row < tile.rows; ++row) {
        const auto part = visible(row);
        part.Write(dots + row, scale, ahead);
        std::fill(dx.Row<T>(row) + part.length, dx.Row<T>(row) + length, T());
      }
    } else {
      rows.SumProducts(partials);
      SumLines(partials, tile.rows, dots);
      sums != nullptr ? rows.AddAndWrite(dots, scale, ahead, sums, sums_pitch)
                      : rows.Write(dots, scale, ahead);
    }
    if (writes_dx_) Scatter(dx, rows_of(kInput), tile.rows, length);
  }

  const SoftmaxParams& lines_;
  bool writes_dx_;
  bool prefetches_;
  const Addend* addend_;
  RowSums<kRoles, Lane> sums_;
  ScratchLayout scratch_;
  ScratchLayout::Array<Lane> dots_;
  ScratchLayout::Array<Lane> partials_;
  ScratchLayout::Array<int16_t> keep_;
  ScratchLayout::Array<std::byte> staging_[3];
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
  const Addend every_row = {.kept = Addend::Numbered(params.lines.rows),
                            .length = params.lines.length};
  if (owes_dx) passes[2].emplace(context, params.lines, every_row, true);
  for (auto& pass : passes) {
    if (pass) pass->Run();
  }
}

bool LinesAreColumns(const SoftmaxParams& lines) {
  const auto& run = lines.rows.inner();
  return lines.plain && run.length >= 16 && run.strides[kProbabilities] == 1 &&
         run.strides[kOut] == 1 && run.strides[kInput] == 1;
}

template <class T>
void RunColumns(const Context& context, const SoftmaxParams& lines) {
  // As wide as stays in the cache between its two passes, but wide enough to stream.
  const int64_t width = std::clamp<int64_t>(32768 / lines.length, 512 / sizeof(T), 2048) / 16 * 16;
  const RowBlocks<kRoles> blocks(lines.rows, width);
  ScratchLayout scratch;
  const auto dots = scratch.Add<LaneFor<T>>(width);
  const auto lost = scratch.Add<LaneFor<T>>(width);
  Team team(context, {.items = blocks.count(),
                      .item_cost = blocks.most_rows() * lines.length,
                      .worker_bytes = scratch.bytes()});
  team.Run([&](Worker& worker) HWY_ATTR {
    worker.ForEachItem([&](int64_t index) HWY_ATTR {
      const auto block = blocks[index];
      const auto columns = [&](int role) {
        const Matrix rows =
            RowTile{block.rows, block.offsets, lines.rows.inner().strides}.Of(lines.operands, role);
        return Matrix{rows.data, rows.dtype, rows.stride, 1};
      };
      ColumnGradients<T>(columns(kProbabilities), columns(kOut), columns(kInput), lines.length,
                         block.rows, dots.In(worker.scratch()), lost.In(worker.scratch()));
    });
  });
}

void SoftmaxBackward(const Context& context, const SoftmaxBackwardParams& params) {
  WithFloatingType(params.lines.operands[kOut].dtype, [&]<class T>(T) HWY_ATTR {
    if (LinesAreColumns(params.lines)) return RunColumns<T>(context, params.lines);
    RunRows<T>(context, params);
  });
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_CPU_KERNEL(SoftmaxBackward, SoftmaxBackwardParams)
#endif
