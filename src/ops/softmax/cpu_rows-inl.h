// Softmax with vectors along the row: every variant, at any length and with any strides.
#if defined(FERRULE_SOFTMAX_CPU_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_SOFTMAX_CPU_ROWS_INL_H_
#undef FERRULE_SOFTMAX_CPU_ROWS_INL_H_
#else
#define FERRULE_SOFTMAX_CPU_ROWS_INL_H_
#endif

#include <cmath>
#include <optional>

#include "backends/cpu/parallel.h"
#include "ops/softmax/cpu_plan.h"
#include "ops/softmax/cpu_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// A block's state between its passes. Each array is indexed by segment, then row.
template <class Lane>
struct BlockState {
  Lane* maxima;
  Lane* sums;
  Lane* factors;  // What turns a tile's exponentials into probabilities.
  Lane* values;
  int64_t tile_step;  // Between tiles in `values`. 0 if only the latest is kept.
};

// One thread's way of taking a tile through its passes.
template <class Precision>
class RowWorker {
 public:
  using Lane = typename Precision::Lane;
  using enum SoftmaxParams::Role;

  struct Layout {
    ScratchLayout::Array<int32_t> visible;
    ScratchLayout::Array<Lane> scaled_factors;
    ScratchLayout::Array<std::byte> staging;
    ScratchLayout::Array<std::byte> outgoing;
    ScratchLayout::Array<int16_t> keep;

    Layout(const RowPlan& plan, ScratchLayout& scratch)
        : visible(scratch.Add<int32_t>(plan.block_rows)),
          scaled_factors(scratch.Add<Lane>(plan.block_rows)),
          staging(scratch.Add<std::byte>(plan.tile_elements() * sizeof(double))),
          outgoing(scratch.Add<std::byte>(plan.tile_elements() * sizeof(Lane))),
          keep(scratch.Add<int16_t>(plan.params.dropout.active
                                        ? plan.block_rows * KeepPitch(plan) + KeepMask::kMargin
                                        : 0)) {}
  };

  RowWorker(const RowPlan& plan, const Layout& layout, std::byte* scratch,
            const BlockState<Lane>& state)
      : plan_(plan), params_(plan.params), layout_(layout), scratch_(scratch), state_(state) {
    const int64_t bytes = params_.rows.count * params_.length * SizeOf(plan.Operand(kOut).dtype);
    const bool in_place = plan.Operand(kOut).data == plan.Operand(kInput).data;
    prefetches_ = bytes >= kPrefetchBytes;
    streams_ = bytes >= kStreamingBytes && !in_place && IsDense(plan.Operand(kOut));
    prefetches_out_ = prefetches_ && !in_place && !streams_;
    if (params_.dropout.active) keep_mask_.emplace(params_.dropout);
  }

  ~RowWorker() {
    if (!streams_) return;
    background_.streamer.Finish();
    hwy::FlushStream();
  }

  RowWorker(const RowWorker&) = delete;
  RowWorker& operator=(const RowWorker&) = delete;

  // Asks the next Exponentiate to fetch what is read and written after it.
  void Expect(const RowBlock& read, const RowBlock& written, int64_t segment) {
    background_.fetching = 0;
    if (!prefetches_) return;
    const int64_t columns = plan_.Columns(segment);
    for (const auto role : {kInput, kMask, kBias}) {
      if (plan_.Has(role)) background_.Fetch(plan_.TileOf(role, read, segment), read.rows, columns);
    }
    if (prefetches_out_ && written.rows > 0) {
      background_.Fetch(plan_.TileOf(kOut, written, segment), written.rows, columns);
    }
  }

  // Reads a tile, and leaves its exponentials, maxima and sums in the block's state.
  void Exponentiate(const RowBlock& block, int64_t segment) {
    const Tile<Lane> tile = TileAt(block, segment);
    Lane* maxima = state_.maxima + segment * plan_.block_rows;
    Lane* sums = state_.sums + segment * plan_.block_rows;
    Read<false>(plan_.TileOf(kInput, block, segment), tile, maxima);
    for (const auto role : {kMask, kBias}) {
      if (plan_.Has(role)) Read<true>(plan_.TileOf(role, block, segment), tile, maxima);
    }
    ExponentiateTile<Precision>(tile, maxima, sums, background_);
  }

  void Write(const RowBlock& block, int64_t segment) {
    const Tile<Lane> tile = TileAt(block, segment);
    const Lane* factors = state_.factors + segment * plan_.block_rows;
    if (plan_.Has(kProbabilities)) {
      WriteTo(plan_.TileOf(kProbabilities, block, segment), tile, factors, {});
    }
    KeptElements kept = {};
    if (keep_mask_) {
      kept = DrawMask(block, segment);
      factors = ScaleForDropout(factors, block.rows);
    }
    const Matrix out = plan_.TileOf(kOut, block, segment);
    if (!streams_) return WriteTo(out, tile, factors, kept);

    // The next Exponentiate streams it out.
    background_.streamer.Finish();
    std::byte* outgoing = layout_.outgoing.In(scratch_);
    WriteTo({outgoing, out.dtype, tile.columns, 1}, tile, factors, kept);
    background_.streamer.Start(outgoing, out.data, tile.rows * tile.columns * SizeOf(out.dtype));
    background_.stream_step = Background::kPeriod * SizeOf(out.dtype);
  }

 private:
  // Anything smaller is likely to be in the second-level cache already.
  static constexpr int64_t kPrefetchBytes = int64_t{256} << 10;

  static int64_t KeepPitch(const RowPlan& plan) { return plan.pitch + 2 * KeepMask::kMargin; }

  bool IsDense(const Matrix& matrix) const {
    return matrix.has_dense_rows() &&
           (plan_.block_rows == 1 || (plan_.segments == 1 && matrix.row_stride == params_.length));
  }

  Tile<Lane> TileAt(const RowBlock& block, int64_t segment) {
    const int64_t columns = plan_.Columns(segment);
    int32_t* visible = layout_.visible.In(scratch_);
    if (params_.queries != 0) {
      int64_t query = block.first_row % params_.queries;
      for (int64_t row = 0; row < block.rows; ++row) {
        const int64_t seen = params_.VisibleColumns(query) - segment * plan_.segment_length;
        visible[row] = static_cast<int32_t>(std::clamp<int64_t>(seen, 0, columns));
        if (++query == params_.queries) query = 0;
      }
    } else if (std::exchange(visible_columns_, columns) != columns) {
      std::fill_n(visible, plan_.block_rows, static_cast<int32_t>(columns));
    }
    return {state_.values + segment * state_.tile_step, plan_.pitch, block.rows, columns, visible};
  }

  template <bool kAdd>
  void Read(const Matrix& from, const Tile<Lane>& tile, Lane* maxima) {
    const Matrix dense = Gather(from, tile.rows, tile.columns, layout_.staging.In(scratch_));
    WithFloatingType(from.dtype,
                     [&]<class T>(T) HWY_ATTR { ReadTile<kAdd, T>(dense, tile, maxima); });
  }

  void WriteTo(const Matrix& to, const Tile<Lane>& tile, const Lane* factors, KeptElements kept) {
    const Matrix dense = DenseStandIn(to, tile.columns, layout_.staging.In(scratch_));
    WithTypeNoWiderThan<Lane>(to.dtype, [&]<class T>(T) HWY_ATTR {
      if (kept.mask != nullptr) return WriteTile<true, T>(tile, factors, kept, dense);
      WriteTile<false, T>(tile, factors, kept, dense);
    });
    Scatter(dense, to, tile.rows, tile.columns);
  }

  KeptElements DrawMask(const RowBlock& block, int64_t segment) {
    int16_t* keep = layout_.keep.In(scratch_) + KeepMask::kMargin;
    const int64_t first = block.first_row * params_.length + segment * plan_.segment_length;
    if (plan_.segments == 1) {
      keep_mask_->Draw(first, block.rows * params_.length, keep);
      return {keep, params_.length};
    }
    for (int64_t row = 0; row < block.rows; ++row) {
      keep_mask_->Draw(first + row * params_.length, plan_.Columns(segment),
                       keep + row * KeepPitch(plan_));
    }
    return {keep, KeepPitch(plan_)};
  }

  const Lane* ScaleForDropout(const Lane* factors, int64_t rows) {
    Lane* scaled = layout_.scaled_factors.In(scratch_);
    const auto scale = static_cast<Lane>(params_.dropout.scale);
    for (int64_t row = 0; row < rows; ++row) scaled[row] = scale == 0 ? 0 : factors[row] * scale;
    return scaled;
  }

  const RowPlan& plan_;
  const SoftmaxParams& params_;
  const Layout& layout_;
  std::byte* scratch_;
  BlockState<Lane> state_;
  bool prefetches_;
  bool prefetches_out_;
  bool streams_;
  int64_t visible_columns_ = 0;
  Background background_;
  std::optional<KeepMask> keep_mask_;
};

// Turns a block's maxima and sums into its factors.
template <class Lane>
void FindFactors(const RowPlan& plan, int64_t rows, const BlockState<Lane>& state) {
  // A row of -inf sums to 0, and its exponentials are 0: times infinity they give NaN.
  const Lane if_empty = plan.params.zero_masked_rows ? 0 : std::numeric_limits<Lane>::infinity();
  if (plan.segments == 1) {
    ForEachVector(hn::ScalableTag<Lane>(), 0, rows, [&](auto d, int64_t row) HWY_ATTR {
      const auto sum = hn::LoadU(d, state.sums + row);
      const auto factor = hn::Div(hn::Set(d, 1), sum);
      hn::StoreU(hn::IfThenElse(hn::Eq(sum, hn::Zero(d)), hn::Set(d, if_empty), factor), d,
                 state.factors + row);
    });
    return;
  }
  const int64_t step = plan.block_rows;
  const int64_t end = plan.segments * step;
  for (int64_t row = 0; row < rows; ++row) {
    double largest = state.maxima[row];
    for (int64_t i = row; i < end; i += step) largest = std::max<double>(largest, state.maxima[i]);
    double total = 0;
    for (int64_t i = row; i < end; i += step) {
      const double weight = std::exp(state.maxima[i] - largest);
      state.factors[i] = static_cast<Lane>(weight);
      total += weight * state.sums[i];
    }
    const double inverse = total == 0 ? if_empty : 1 / total;
    for (int64_t i = row; i < end; i += step) {
      state.factors[i] = static_cast<Lane>(state.factors[i] * inverse);
    }
  }
}

template <class Lane>
struct BlockStateLayout {
  BlockStateLayout(const RowPlan& plan, ScratchLayout& scratch)
      : maxima(scratch.Add<Lane>(plan.segments * plan.block_rows)),
        sums(scratch.Add<Lane>(plan.segments * plan.block_rows)),
        factors(scratch.Add<Lane>(plan.segments * plan.block_rows)) {}

  BlockState<Lane> In(std::byte* scratch, Lane* values, int64_t tile_step) const {
    return {maxima.In(scratch), sums.In(scratch), factors.In(scratch), values, tile_step};
  }

  ScratchLayout::Array<Lane> maxima;
  ScratchLayout::Array<Lane> sums;
  ScratchLayout::Array<Lane> factors;
};

// Gives each thread whole blocks. It writes one block as it reads the next, tile by tile, into the
// space that the write has freed, so that reading, arithmetic and writing overlap.
template <class Precision>
void SoftmaxByBlocks(const Context& context, const RowPlan& plan) {
  using Lane = typename Precision::Lane;
  ScratchLayout scratch;
  const BlockStateLayout<Lane> state_layout(plan, scratch);
  const auto values = scratch.Add<Lane>(plan.segments * plan.tile_elements());
  const typename RowWorker<Precision>::Layout layout(plan, scratch);
  Team team(context, {.items = plan.blocks,
                      .item_cost = plan.segments * plan.tile_elements(),
                      .worker_bytes = scratch.bytes()});
  team.Run([&](Worker& worker) HWY_ATTR {
    std::byte* own = worker.scratch();
    const BlockState<Lane> state = state_layout.In(own, values.In(own), plan.tile_elements());
    RowWorker<Precision> rows(plan, layout, own, state);
    RowBlock unwritten = {};
    RowBlock next = {};
    int64_t next_index = -1;
    worker.ForEachItem([&](int64_t index) HWY_ATTR {
      const RowBlock block = index == next_index ? next : plan.Block(index);
      next_index = std::min(index + 1, plan.blocks - 1);
      next = next_index == index ? block : plan.Block(next_index);
      for (int64_t segment = 0; segment < plan.segments; ++segment) {
        if (unwritten.rows > 0) rows.Write(unwritten, segment);
        if (segment + 1 < plan.segments) {
          rows.Expect(block, unwritten, segment + 1);
        } else {
          rows.Expect(next, block, 0);
        }
        rows.Exponentiate(block, segment);
      }
      FindFactors(plan, block.rows, state);
      unwritten = block;
    });
    for (int64_t segment = 0; unwritten.rows > 0 && segment < plan.segments; ++segment) {
      rows.Write(unwritten, segment);
    }
  });
}

// For few, long rows: all threads share the segments of one block at a time.
template <class Precision>
void SoftmaxBySegments(const Context& context, const RowPlan& plan, bool keeps_exponentials) {
  using Lane = typename Precision::Lane;
  ScratchLayout shared;
  ScratchLayout own;
  const BlockStateLayout<Lane> state_layout(plan, shared);
  const auto values = keeps_exponentials ? shared.Add<Lane>(plan.segments * plan.tile_elements())
                                         : own.Add<Lane>(plan.tile_elements());
  const typename RowWorker<Precision>::Layout layout(plan, own);
  Team team(context, {.items = plan.segments,
                      .item_cost = plan.tile_elements(),
                      .worker_bytes = own.bytes(),
                      .shared_bytes = shared.bytes()});
  const auto state_for = [&](std::byte* worker_scratch) HWY_ATTR {
    std::byte* common = team.shared_scratch();
    return keeps_exponentials ? state_layout.In(common, values.In(common), plan.tile_elements())
                              : state_layout.In(common, values.In(worker_scratch), 0);
  };
  for (int64_t index = 0; index < plan.blocks; ++index) {
    const RowBlock block = plan.Block(index);
    for (const bool writing : {false, true}) {
      if (writing) FindFactors(plan, block.rows, state_for(team.shared_scratch()));
      team.Run([&](Worker& worker) HWY_ATTR {
        RowWorker<Precision> rows(plan, layout, worker.scratch(), state_for(worker.scratch()));
        worker.ForEachItem([&](int64_t segment) HWY_ATTR {
          if (!writing || !keeps_exponentials) {
            rows.Expect(block, writing ? block : RowBlock{},
                        std::min(segment + 1, plan.segments - 1));
            rows.Exponentiate(block, segment);
          }
          if (writing) rows.Write(block, segment);
        });
      });
    }
  }
}

template <class Precision>
void SoftmaxAlongRows(const Context& context, const SoftmaxParams& params) {
  using Lane = typename Precision::Lane;
  const RowPlan plan(params, kLanes<hn::ScalableTag<Lane>>);
  if (plan.segments > 1) {
    const bool fits =
        plan.segments * plan.tile_elements() * int64_t{sizeof(Lane)} <= kMostKeptBytes;
    const int64_t threads =
        Team::SizeFor(context, {.items = plan.segments, .item_cost = plan.tile_elements()});
    const bool leaves_threads_idle = RoundUp(plan.blocks, threads) * 4 > plan.blocks * 5;
    if (!fits || leaves_threads_idle) return SoftmaxBySegments<Precision>(context, plan, fits);
  }
  SoftmaxByBlocks<Precision>(context, plan);
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
