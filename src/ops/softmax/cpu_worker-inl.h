// One thread's handling of tiles: it brings masks, biases, other types and odd strides into the
// one form that the tile loop takes, and its results back out.
#if defined(FERRULE_SOFTMAX_CPU_WORKER_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_SOFTMAX_CPU_WORKER_INL_H_
#undef FERRULE_SOFTMAX_CPU_WORKER_INL_H_
#else
#define FERRULE_SOFTMAX_CPU_WORKER_INL_H_
#endif

#include <array>
#include <cmath>
#include <optional>

#include "ops/softmax/cpu_scores-inl.h"
#include "ops/softmax/cpu_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// Where a block's exponentials and statistics wait to be written.
template <class Lane>
struct BlockState {
  Statistics<Lane> statistics;
  Lane* exponentials;
  int64_t tile_step;  // Between tiles in `exponentials`. 0 if only the latest is kept.
};

inline constexpr RowBlock kNoBlock = {};

struct TileIndex {
  const RowBlock& block;
  int64_t segment;
};

template <class Precision>
class TileWorker {
 public:
  using Lane = typename Precision::Lane;
  using enum SoftmaxParams::Role;
  static constexpr int64_t kN = kLanes<hn::ScalableTag<Lane>>;

  struct Layout {
    Layout(const SoftmaxPlan& plan, ScratchLayout& scratch)
        : partials(scratch.Add<Lane>(plan.across ? 0 : RoundUp(plan.full_tile.lines, kN) * kN)),
          scaled_factors(scratch.Add<Lane>(plan.padded_rows)),
          outgoing(scratch.Add<Lane>(2 * plan.tile_elements())),
          keep(scratch.Add<int16_t>(
              plan.params.dropout.active
                  ? KeepMask::Room(plan.params.length, plan.blocks.most_rows(), plan.segment_length)
                  : 0)),
          transposed_keep(scratch.Add<int16_t>(
              plan.across && plan.params.dropout.active ? plan.tile_elements() : 0)) {
      for (const auto role : {kInput, kMask, kBias}) {
        const int64_t elements =
            plan.Has(kMask) || plan.Has(kBias) || role == kInput ? plan.tile_elements() : 0;
        gathered[role] = scratch.Add<std::byte>(elements * sizeof(double));
        terms[role] = scratch.Add<std::byte>(elements * sizeof(Lane));
      }
    }

    ScratchLayout::Array<Lane> partials;
    ScratchLayout::Array<Lane> scaled_factors;
    ScratchLayout::Array<std::byte> gathered[3];
    ScratchLayout::Array<std::byte> terms[3];  // The first then holds their sum.
    ScratchLayout::Array<Lane> outgoing;  // Two tiles: one is filled while the other is streamed.
    ScratchLayout::Array<int16_t> keep;
    ScratchLayout::Array<int16_t> transposed_keep;
  };

  TileWorker(const SoftmaxPlan& plan, const Layout& layout, std::byte* scratch,
             const BlockState<Lane>& state)
      : plan_(plan), params_(plan.params), layout_(layout), scratch_(scratch), state_(state) {
    const Matrix& input = plan.Operand(kInput);
    const Matrix& out = plan.Operand(kOut);
    converts_ =
        plan.Has(kMask) || plan.Has(kBias) || input.dtype != out.dtype || plan.masks_hidden();
    const auto differs = [&](auto role) {
      return plan.Has(role) && plan.Operand(role).dtype != input.dtype;
    };
    mixes_types_ = differs(kMask) || differs(kBias);
    const bool dense_tiles = plan.full_tile.lines == 1 || out.row_stride == plan.full_tile.width;
    streams_ = params_.rows.count * params_.length * SizeOf(out.dtype) >= kStreamingBytes &&
               out.data != input.data && out.has_dense_rows() && dense_tiles;
    if (params_.dropout.active) keep_mask_.emplace(params_.dropout);
    pass_.read.now = pass_.written.now = Nowhere();
    pass_.read.next = pass_.written.next = Nowhere();
    pass_.pitch = plan.pitch;
    pass_.partial_sums = layout.partials.In(scratch);
    pass_.streamer = streams_ ? &streamer_ : nullptr;
  }

  ~TileWorker() {
    if (!streams_) return;
    streamer_.Finish();
    hwy::FlushStream();
  }

  TileWorker(const TileWorker&) = delete;
  TileWorker& operator=(const TileWorker&) = delete;

  // Writes a segment of one block, and exponentiates that segment of another in its place. Either
  // block may be empty. The next tiles are only prefetched.
  void Step(const RowBlock& written, const RowBlock& read, int64_t segment, TileIndex next_written,
            TileIndex next_read) {
    pass_.exponentials = state_.exponentials + segment * state_.tile_step;
    pass_.statistics = state_.statistics + segment * plan_.padded_rows;
    pass_.keep = {};
    if (written.rows > 0) {
      if (plan_.Has(kProbabilities)) Write(kProbabilities, written, kNoBlock, segment);
      if (keep_mask_) PrepareDropout(*keep_mask_, written, segment);
    }
    if (read.rows > 0) {
      PrepareScores(read, segment);
      pass_.read.next = Prefetchable(kInput, next_read);
      pass_.written.next = streams_ ? pass_.read.next : Prefetchable(kOut, next_written);
    }
    if (written.rows == 0) {
      Run(written, read, segment);
    } else if (streams_) {
      Stream(written, read, segment);
    } else {
      Write(kOut, written, read, segment);
    }
    if (plan_.across || read.rows == 0) return;
    SumLines(pass_.partial_sums, read.rows, pass_.statistics.sums);
  }

 private:
  // Stands for lines that are not used. Prefetching it fetches nothing new.
  HWY_INLINE Matrix Nowhere() const {
    return {reinterpret_cast<std::byte*>(state_.exponentials), FERRULE_U8, 0, 1};
  }

  HWY_INLINE Matrix Prefetchable(SoftmaxParams::Role role, TileIndex tile) const {
    if (tile.block.rows > 0 && plan_.Operand(role).has_dense_rows()) {
      return plan_.Tile(role, tile.block, tile.segment);
    }
    return Nowhere();
  }

  // Calls visit(In(), Out()) with the types in which the tile loop reads and writes.
  template <class Visit>
  HWY_INLINE void WithTypes(const Visit& visit) const {
    const DType out = params_.operands[kOut].dtype;
    if constexpr (std::is_same_v<Lane, double>) {
      WithFloatingType(out, [&](auto type) FERRULE_INLINE { visit(Lane(), type); });
    } else if constexpr (std::is_same_v<Precision, ExpForF32>) {
      visit(Lane(), Lane());
    } else {
      const auto with_out = [&](auto type) FERRULE_INLINE {
        return converts_ ? visit(Lane(), type) : visit(type, type);
      };
      return out == FERRULE_F16 ? with_out(F16()) : with_out(BF16());
    }
  }

  Matrix Gathered(SoftmaxParams::Role role, const RowBlock& block, int64_t segment) const {
    const TileShape shape = plan_.Shape(block, segment);
    return Gather(plan_.Tile(role, block, segment), shape.lines, shape.width,
                  layout_.gathered[role].In(scratch_));
  }

  // (input + mask) + bias in scratch. Along rows it also leaves each line's maxima in `partials`.
  Matrix SumOfTerms(const RowBlock& block, int64_t segment) const {
    const TileShape shape = plan_.Shape(block, segment);
    const auto in_scratch = [&](int term) {
      return Matrix{layout_.terms[term].In(scratch_),
                    sizeof(Lane) == sizeof(float) ? FERRULE_F32 : FERRULE_F64, plan_.pitch, 1};
    };
    Matrix terms[3];
    int count = 0;
    for (const auto role : {kInput, kMask, kBias}) {
      if (!plan_.Has(role)) continue;
      terms[count] = Gathered(role, block, segment);
      if (mixes_types_) terms[count] = Widened<Lane>(terms[count], in_scratch(count), shape);
      ++count;
    }
    Lane* partials = plan_.across ? nullptr : layout_.partials.In(scratch_);
    WithFloatingType(terms[0].dtype, [&]<class T>(T) FERRULE_INLINE {
      const std::array add = {AddTerms<1, T, Lane>, AddTerms<2, T, Lane>, AddTerms<3, T, Lane>};
      add[count - 1](terms, in_scratch(0), shape, partials);
    });
    return in_scratch(0);
  }

  void PrepareScores(const RowBlock& block, int64_t segment) {
    const TileShape shape = plan_.Shape(block, segment);
    const Matrix scores = converts_ ? SumOfTerms(block, segment) : Gathered(kInput, block, segment);
    pass_.read.now = scores;
    Lane* partials = layout_.partials.In(scratch_);
    if (plan_.masks_hidden()) HideFuture(params_, block.first_row, scores, shape, partials);
    WithTypes([&]<class In>(In, auto) FERRULE_INLINE {
      if (plan_.across) return FindMaximaAcross<In>(scores, shape, pass_.statistics);
      if (!plan_.skips_hidden()) {
        if (!converts_) FindMaximaAlong<In>(scores, shape, partials);
        return;
      }
      for (int64_t line = 0; line < shape.lines; ++line) {
        const TileShape visible = {1, plan_.VisibleWidth(block, segment, line)};
        FindMaximaAlong<In>(scores.At(line, 0), visible, partials + line * kN);
      }
    });
    if (plan_.across) return;
    ReduceLines(partials, shape.lines, pass_.statistics.maxima,
                [](auto a, auto b) FERRULE_INLINE { return hn::Max(a, b); });
  }

  void PrepareDropout(const KeepMask& mask, const RowBlock& block, int64_t segment) {
    const TileShape shape = plan_.Shape(block, segment);
    const int64_t length = plan_.across ? shape.lines : shape.width;
    int16_t* room = layout_.keep.In(scratch_);
    pass_.keep = mask.DrawLines(block.first_row * params_.length + segment * plan_.segment_length,
                                params_.length, block.rows, length, room);
    if (plan_.across) {
      int16_t* lines = layout_.transposed_keep.In(scratch_);
      cpu::CopyMatrix(
          {reinterpret_cast<std::byte*>(pass_.keep.first), FERRULE_F16, 1, pass_.keep.pitch},
          {reinterpret_cast<std::byte*>(lines), FERRULE_F16, plan_.pitch, 1}, length, block.rows);
      pass_.keep = {lines, plan_.pitch};
    }
    Lane* scaled = layout_.scaled_factors.In(scratch_);
    const auto scale = static_cast<Lane>(params_.dropout.scale);
    for (int64_t row = 0; row < block.rows; ++row) {
      scaled[row] = scale == 0 ? 0 : pass_.statistics.factors[row] * scale;
    }
    pass_.statistics.factors = scaled;
  }

  // Runs lines that all have the same widths.
  void RunLines(int64_t first, int64_t end, int64_t written_width, int64_t read_width) {
    if (first == end) return;
    pass_.written.width = written_width;
    pass_.read.width = read_width;
    WithTypes([&]<class In, class Out>(In, Out) FERRULE_INLINE {
      const auto run = [&]<Variant kVariant> FERRULE_INLINE {
        (plan_.across ? RunTilePass<Precision, true, kVariant, In, Out>
                      : RunTilePass<Precision, false, kVariant, In, Out>)(pass_, first, end);
      };
      // Dropout never narrows f64.
      if constexpr (sizeof(Lane) == sizeof(float) || sizeof(Out) == sizeof(Lane)) {
        if (pass_.keep.first != nullptr) return run.template operator()<Variant::kDropout>();
      }
      if (params_.logarithm) return run.template operator()<Variant::kLogarithm>();
      run.template operator()<Variant::kPlain>();
    });
  }

  void Run(const RowBlock& written, const RowBlock& read, int64_t segment) {
    if (plan_.skips_hidden()) return RunCausal(written, read, segment);
    const TileShape out = plan_.Shape(written, segment);
    const TileShape in = plan_.Shape(read, segment);
    const int64_t both = std::min(out.lines, in.lines);
    RunLines(0, both, out.width, in.width);
    RunLines(both, out.lines, out.width, 0);
    RunLines(both, in.lines, 0, in.width);
    // A row that sees NaN, or nothing, has been written as NaN throughout.
    for (int64_t line = 0; plan_.masks_hidden() && line < written.rows; ++line) {
      if (!std::isfinite(pass_.statistics.factors[line])) ZeroHidden(written, segment, line);
    }
  }

  void ZeroHidden(const RowBlock& written, int64_t segment, int64_t line) const {
    const int64_t visible = plan_.VisibleWidth(written, segment, line);
    const Matrix hidden = pass_.written.now.At(line, visible);
    hwy::ZeroBytes(hidden.data,
                   (plan_.Shape(written, segment).width - visible) * SizeOf(hidden.dtype));
  }

  void RunCausal(const RowBlock& written, const RowBlock& read, int64_t segment) {
    for (int64_t line = 0; line < std::max(written.rows, read.rows); ++line) {
      const int64_t visible = plan_.VisibleWidth(written, segment, line);
      // In case it sees nothing.
      if (line < read.rows) std::fill_n(pass_.partial_sums + line * kN, kN, 0);
      RunLines(line, line + 1, visible, plan_.VisibleWidth(read, segment, line));
      if (line < written.rows) ZeroHidden(written, segment, line);
    }
  }

  std::byte* Outgoing() const {
    return reinterpret_cast<std::byte*>(layout_.outgoing.In(scratch_) +
                                        spare_ * plan_.tile_elements());
  }

  void Write(SoftmaxParams::Role role, const RowBlock& written, const RowBlock& read,
             int64_t segment) {
    const TileShape shape = plan_.Shape(written, segment);
    const Matrix to = plan_.Tile(role, written, segment);
    pass_.written.now = DenseStandIn(to, shape.width, Outgoing());
    Run(written, read, segment);
    Scatter(pass_.written.now, to, shape.lines, shape.width);
  }

  // Writes to scratch, from where the next step streams it out.
  void Stream(const RowBlock& written, const RowBlock& read, int64_t segment) {
    const TileShape shape = plan_.Shape(written, segment);
    const Matrix to = plan_.Tile(kOut, written, segment);
    std::byte* outgoing = Outgoing();
    pass_.written.now = {outgoing, to.dtype, shape.width, 1};
    Run(written, read, segment);
    streamer_.Finish();
    streamer_.Start(outgoing, to.data, shape.lines * shape.width * SizeOf(to.dtype));
    spare_ ^= 1;
  }

  const SoftmaxPlan& plan_;
  const SoftmaxParams& params_;
  const Layout& layout_;
  std::byte* scratch_;
  BlockState<Lane> state_;
  bool converts_;
  bool mixes_types_;
  bool streams_;
  int spare_ = 0;
  TilePass<Lane> pass_;
  Streamer streamer_;
  std::optional<KeepMask> keep_mask_;
};

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
