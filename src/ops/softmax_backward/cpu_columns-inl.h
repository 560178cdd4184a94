// Softmax's gradient along an outer axis, where a line holds one element each of many softmaxes.
#if defined(FERRULE_SOFTMAX_BACKWARD_CPU_COLUMNS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_SOFTMAX_BACKWARD_CPU_COLUMNS_INL_H_
#undef FERRULE_SOFTMAX_BACKWARD_CPU_COLUMNS_INL_H_
#else
#define FERRULE_SOFTMAX_BACKWARD_CPU_COLUMNS_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/parallel.h"
#include "backends/cpu/reduce-inl.h"
#include "ops/softmax_backward/cpu_terms-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

inline bool LinesAreColumns(const SoftmaxParams& lines) {
  using enum SoftmaxParams::Role;
  const auto& run = lines.rows.inner();
  const auto runs_across = [&](int role) {
    return std::abs(run.strides[role]) < std::abs(lines.operands[role].stride);
  };
  return lines.plain && run.length >= 16 &&
         (lines.length <= 2 ||
          runs_across(kProbabilities) + runs_across(kOut) + runs_across(kInput) >= 2);
}

template <class T, Variant kVariant>
class ColumnPass {
 public:
  explicit ColumnPass(const SoftmaxParams& params)
      : params_(params),
        // As wide as stays in the cache between its two passes, but wide enough to stream.
        blocks_(params.rows,
                std::clamp<int64_t>(32768 / params.length, 512 / sizeof(T), 2048) / 16 * 16),
        sums_(layout_.Add<Lane>(blocks_.most_rows())),
        lost_(layout_.Add<Lane>(blocks_.most_rows())) {
    const int64_t elements = std::min(params.length, kStagedLines) * blocks_.most_rows();
    for (const int role : {kProbabilities, kOut, kInput}) {
      staging_[role] =
          layout_.Add<std::byte>(params.rows.inner().strides[role] == 1 ? 0 : elements * sizeof(T));
    }
  }

  void Run(const Context& context) const {
    Team team(context, {.items = blocks_.count(),
                        .item_cost = blocks_.most_rows() * params_.length,
                        .worker_bytes = layout_.bytes()});
    team.Run([&](Worker& worker) HWY_ATTR {
      worker.ForEachItem([&](int64_t index)
                             HWY_ATTR { RunBlock(blocks_[index], worker.scratch()); });
    });
  }

 private:
  using enum SoftmaxParams::Role;
  using Lane = LaneFor<T>;
  using Terms = GradientTerms<T, kVariant>;
  using D = hn::ScalableTag<Lane>;
  static constexpr int64_t kStagedLines = 32;

  void RunBlock(const RowBlock& block, std::byte* scratch) const {
    const int64_t width = block.rows;
    const auto lines_of = [&](int role, int64_t first) {
      const Matrix rows =
          RowOf(params_.operands[role], block.offsets[role], params_.rows.inner().strides[role]);
      return Matrix{rows.data, rows.dtype, rows.stride, rows.row_stride}.At(first, 0);
    };
    const auto for_each_strip = [&](const auto& visit) FERRULE_INLINE {
      for (int64_t first = 0; first < params_.length; first += kStagedLines) {
        const int64_t count = std::min(kStagedLines, params_.length - first);
        const auto gather = [&](int role) {
          return Gather(lines_of(role, first), count, width, staging_[role].In(scratch));
        };
        visit(first, count, gather(kProbabilities), gather(kOut));
      }
    };
    Lane* sums = sums_.In(scratch);
    Lane* lost = lost_.In(scratch);
    std::fill_n(sums, width, 0);
    std::fill_n(lost, width, 0);
    for_each_strip([&](int64_t, int64_t count, const Matrix& y, const Matrix& g)
                       FERRULE_INLINE { AddLines(y, g, {count, width}, sums, lost); });
    ForEachVector(D(), 0, width, [&](auto d, int64_t i) FERRULE_INLINE {
      hn::StoreU(Settled(hn::LoadU(d, sums + i), hn::LoadU(d, lost + i)), d, sums + i);
    });
    for_each_strip([&](int64_t first, int64_t count, const Matrix& y,
                       const Matrix& g) FERRULE_INLINE {
      const Matrix dx = DenseStandIn(lines_of(kInput, first), width, staging_[kInput].In(scratch));
      WriteLines(y, g, dx, {count, width}, sums);
      Scatter(dx, lines_of(kInput, first), count, width);
    });
  }

  static HWY_NOINLINE void AddLines(const Matrix y, const Matrix g, TileShape shape, Lane* sums,
                                    Lane* lost) {
    constexpr int64_t kAtOnce = 8;  // Lines that are summed in registers, and read as streams.
    for (int64_t first = 0; first < shape.lines; first += kAtOnce) {
      const int64_t end = std::min(first + kAtOnce, shape.lines);
      ForEachVector(D(), 0, shape.width, [&](auto d, int64_t i) FERRULE_INLINE {
        auto part = hn::Zero(d);
        for (int64_t line = first; line < end; ++line) {
          part = Terms::Add(LoadWide(d, y.Row<T>(line) + i), LoadWide(d, g.Row<T>(line) + i), part);
        }
        auto sum = hn::LoadU(d, sums + i);
        auto error = hn::LoadU(d, lost + i);
        AddCompensated(part, sum, error);
        hn::StoreU(sum, d, sums + i);
        hn::StoreU(error, d, lost + i);
      });
    }
  }

  static HWY_NOINLINE void WriteLines(const Matrix y, const Matrix g, const Matrix dx,
                                      TileShape shape, const Lane* sums) {
    for (int64_t line = 0; line < shape.lines; ++line) {
      WriteRow<Range::kAny>(D(), dx.Row<T>(line), 0, shape.width, [&](int64_t i) FERRULE_INLINE {
        const auto load = [&](const auto* from) FERRULE_INLINE {
          return shape.width < kLanes<D> ? LoadPartial(D(), from, shape.width)
                                         : LoadWide(D(), from + i);
        };
        return Terms::Dx(load(y.Row<T>(line)), load(g.Row<T>(line)), load(sums));
      });
    }
  }

  const SoftmaxParams& params_;
  RowBlocks<kRoles> blocks_;
  ScratchLayout layout_;
  ScratchLayout::Array<Lane> sums_;
  ScratchLayout::Array<Lane> lost_;
  ScratchLayout::Array<std::byte> staging_[kRoles];
};

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
