// Shares the tiles of cpu_plan.h among threads.
#include <algorithm>

#include "backends/cpu/kernel.h"
#include "backends/cpu/parallel.h"
#include "ops/softmax/cpu_plan.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/softmax/cpu.cc"
#include <hwy/foreach_target.h>

#include "ops/softmax/cpu_worker-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

template <class Lane>
class StatisticsLayout {
 public:
  StatisticsLayout(const SoftmaxPlan& plan, ScratchLayout& scratch)
      : count_(plan.segments * plan.padded_rows), all_(scratch.Add<Lane>(3 * count_)) {}

  Statistics<Lane> In(std::byte* scratch) const {
    Lane* first = all_.In(scratch);
    return {first, first + count_, first + 2 * count_};
  }

 private:
  int64_t count_;
  ScratchLayout::Array<Lane> all_;
};

// Gives each thread whole blocks. It writes each one while it exponentiates its next.
template <class Precision>
void ShareBlocks(const Context& context, const SoftmaxPlan& plan) {
  using Lane = typename Precision::Lane;
  ScratchLayout scratch;
  const StatisticsLayout<Lane> statistics(plan, scratch);
  const auto exponentials = scratch.Add<Lane>(plan.segments * plan.tile_elements());
  const typename TileWorker<Precision>::Layout layout(plan, scratch);
  Team team(context, {.items = plan.blocks.count(),
                      .item_cost = plan.segments * plan.tile_cost(),
                      .worker_bytes = scratch.bytes()});
  team.Run([&](Worker& worker) HWY_ATTR {
    std::byte* own = worker.scratch();
    TileWorker<Precision> tiles(plan, layout, own,
                                {statistics.In(own), exponentials.In(own), plan.tile_elements()});
    RowBlock unwritten = kNoBlock;

    worker.ForEachItem([&](int64_t index) HWY_ATTR {
      const RowBlock block = plan.blocks[index];
      const RowBlock next = index + 1 < plan.blocks.count() ? plan.blocks[index + 1] : kNoBlock;
      const int64_t last = plan.segments - 1;
      for (int64_t segment = 0; segment < last; ++segment) {
        tiles.Step(unwritten, block, segment, {unwritten, segment + 1}, {block, segment + 1});
      }
      tiles.Step(unwritten, block, last, {block, 0}, {next, 0});
      FindFactors(plan, block.rows, statistics.In(own));
      unwritten = block;
    });
    for (int64_t segment = 0; unwritten.rows > 0 && segment < plan.segments; ++segment) {
      tiles.Step(unwritten, kNoBlock, segment, {kNoBlock, 0}, {kNoBlock, 0});
    }
  });
}

// For few, long rows: all threads share the segments of one block at a time.
template <class Precision>
void ShareSegments(const Context& context, const SoftmaxPlan& plan, bool keeps_exponentials) {
  using Lane = typename Precision::Lane;
  ScratchLayout shared;
  ScratchLayout own;
  const StatisticsLayout<Lane> statistics(plan, shared);
  const auto exponentials = keeps_exponentials
                                ? shared.Add<Lane>(plan.segments * plan.tile_elements())
                                : own.Add<Lane>(plan.tile_elements());
  const typename TileWorker<Precision>::Layout layout(plan, own);
  Team team(context, {.items = plan.segments,
                      .item_cost = plan.tile_cost(),
                      .worker_bytes = own.bytes(),
                      .shared_bytes = shared.bytes()});
  const auto run = [&](const RowBlock& written, const RowBlock& read) HWY_ATTR {
    team.Run([&](Worker& worker) HWY_ATTR {
      TileWorker<Precision> tiles(
          plan, layout, worker.scratch(),
          {statistics.In(team.shared_scratch()),
           exponentials.In(keeps_exponentials ? team.shared_scratch() : worker.scratch()),
           keeps_exponentials ? plan.tile_elements() : 0});
      worker.ForEachItem([&](int64_t segment) HWY_ATTR {
        const int64_t next = std::min(segment + 1, plan.segments - 1);
        if (const RowBlock& again = written; !keeps_exponentials && again.rows > 0) {
          tiles.Step(kNoBlock, again, segment, {again, segment}, {again, next});
        }
        tiles.Step(written, read, segment, {written, next}, {read, next});
      });
    });
  };
  RowBlock unwritten = kNoBlock;
  for (int64_t index = 0; index < plan.blocks.count(); ++index) {
    const RowBlock block = plan.blocks[index];
    if (!keeps_exponentials && index > 0) run(std::exchange(unwritten, kNoBlock), kNoBlock);
    run(unwritten, block);
    FindFactors(plan, block.rows, statistics.In(team.shared_scratch()));
    unwritten = block;
  }
  run(unwritten, kNoBlock);
}

template <class Precision>
void SoftmaxWith(const Context& context, const SoftmaxParams& params) {
  const SoftmaxPlan plan(params, kLanes<hn::ScalableTag<typename Precision::Lane>>);
  if (plan.segments > 1) {
    const bool fits = plan.blocks.most_rows() * params.length <= kMostKeptElements;
    const int64_t threads =
        Team::SizeFor(context, {.items = plan.segments, .item_cost = plan.tile_cost()});
    const bool leaves_threads_idle =
        RoundUp(plan.blocks.count(), threads) * 4 > plan.blocks.count() * 5;
    if (!fits || leaves_threads_idle) return ShareSegments<Precision>(context, plan, fits);
  }
  ShareBlocks<Precision>(context, plan);
}

void Softmax(const Context& context, const SoftmaxParams& params) {
  if (const int axis = BetterInnerAxis(params); axis != 0) {
    SoftmaxParams reordered = params;
    std::rotate(reordered.rows.axes, reordered.rows.axes + axis, reordered.rows.axes + axis + 1);
    return Softmax(context, reordered);
  }
  const DType input = params.operands[SoftmaxParams::kInput].dtype;
  const DType out = params.operands[SoftmaxParams::kOut].dtype;
  if (input == FERRULE_F64 || out == FERRULE_F64) return SoftmaxWith<ExpForF64>(context, params);
  if (out == FERRULE_F32) return SoftmaxWith<ExpForF32>(context, params);
  SoftmaxWith<ExpFor16Bits>(context, params);
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_CPU_KERNEL(Softmax, SoftmaxParams)
#endif
