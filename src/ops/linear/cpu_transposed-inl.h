// With few rows and a weight of dense columns, lanes are columns and the weight is read where it
// lies.
#if defined(FERRULE_LINEAR_CPU_TRANSPOSED_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_LINEAR_CPU_TRANSPOSED_INL_H_
#undef FERRULE_LINEAR_CPU_TRANSPOSED_INL_H_
#else
#define FERRULE_LINEAR_CPU_TRANSPOSED_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/dots-inl.h"
#include "backends/cpu/matrix-inl.h"
#include "ops/linear/cpu_operands-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

template <class T>
class TransposedWeight {
 public:
  static bool Suits(const LinearParams& params) {
    return HasDenseColumns(params) && params.rows.count <= 2 * kMostRowsAtOnce;
  }

  TransposedWeight(const Context& context, const LinearParams& params)
      : params_(params),
        pitch_(WordPitch<T>(params.depth)),
        width_(StripeWidth(context)),
        words_(layout_.Add<float>(params.rows.count * pitch_)),
        recent_(layout_.Add<float>(params.rows.count * width_)),
        totals_(layout_.Add<float>(params.rows.count * width_)) {}

  Job job() const {
    return {.items = CeilDiv(params_.columns, width_),
            .item_cost = width_ * ColumnCost(),
            .worker_bytes = layout_.bytes()};
  }

  void Work(Worker& worker) const {
    for (int64_t row = 0; row < params_.rows.count; ++row) {
      StageWords<T>(RowOf(params_, LinearParams::kX, row), params_.depth,
                    words_.In(worker.scratch()) + row * pitch_);
    }
    worker.ForEachItem([&](int64_t item) HWY_ATTR { Run(item * width_, worker.scratch()); });
  }

 private:
  static constexpr int kMostRowsAtOnce = 4;
  static constexpr int64_t kStreams = 8;  // Steps of depth that are read side by side.
  static constexpr int64_t kDepthInOneSum = 256;

  int64_t ColumnCost() const { return params_.depth * (params_.rows.count + 4) / 64 + 1; }

  // As wide as the threads and the first-level cache allow, as memory serves long runs best.
  int64_t StripeWidth(const Context& context) const {
    const int64_t threads =
        Team::SizeFor(context, {.items = params_.columns, .item_cost = ColumnCost()});
    const int64_t stripes =
        RoundUp(CeilDiv(params_.columns * params_.rows.count, int64_t{6144}), threads);
    return RoundUp(CeilDiv(params_.columns, stripes), kPanelWidth);
  }

  void Run(int64_t first, std::byte* scratch) const {
    const int64_t rows = params_.rows.count;
    const int64_t count = std::min(width_, params_.columns - first);
    float* recent = recent_.In(scratch);
    float* totals = totals_.In(scratch);
    std::fill_n(totals, rows * width_, 0);
    for (int64_t slice = 0; slice < params_.depth; slice += kDepthInOneSum) {
      std::fill_n(recent, rows * width_, 0);
      for (int64_t begin = slice; begin < std::min(slice + kDepthInOneSum, params_.depth);
           begin += kStreams) {
        InEvenPasses<kMostRowsAtOnce>(rows, [&](int64_t row, auto some, int64_t,
                                                int64_t) FERRULE_INLINE {
          AddSteps<some>(words_.In(scratch) + row * pitch_ + begin / kPerWord<T>,
                         WeightOf(params_).At(first, begin),
                         std::min(kStreams, params_.depth - begin), count, recent + row * width_);
        });
      }
      for (int64_t i = 0; i < rows * width_; i += kFloats) {
        hn::Store(hn::Add(hn::Load(Floats(), totals + i), hn::Load(Floats(), recent + i)), Floats(),
                  totals + i);
      }
    }
    for (int64_t column = 0; column < count; column += kMostColumns) {
      Columns<T>(params_, first + column, std::min(kMostColumns, count - column))
          .Write(0, rows, totals + column, width_);
    }
  }

  template <int kRows>
  HWY_NOINLINE void AddSteps(const float* words, const Matrix& weight, int64_t steps,
                             int64_t columns, float* sums) const {
    static constexpr T kZeros[2 * kFloats] = {};
    const T* const start = weight.Row<const T>(0);
    const int64_t stride = weight.stride;
    const int64_t pitch = pitch_;
    const int64_t width = width_;
    ForEachSpan(Floats(), 0, columns, [&](auto span) FERRULE_INLINE {
      RegisterTile<T, kRows, 2> tile;
      for (int64_t step = 0; step < steps; step += kPerWord<T>) {
        const T* line = start + step * stride + span.begin;
        const T* lines[] = {line, step + 1 < steps ? line + stride : kZeros};
        for (int64_t i = 0; i < kPerWord<T>; ++i) {
          span.template Prefetch<T>(reinterpret_cast<uintptr_t>(start) +
                                    (step + i + kStreams) * stride * sizeof(T));
        }
        const auto pair = span.size() == 2 * kFloats ? LoadColumnWords(lines, 0)
                                                     : LoadFirstColumnWords(lines, span.size());
        tile.Add(words + step / kPerWord<T>, pitch, {pair.low, pair.high});
      }
      tile.ForEach([&](int row, int v) FERRULE_INLINE {
        float* sum = sums + row * width + span.begin + v * kFloats;
        hn::Store(hn::Add(hn::Load(Floats(), sum), tile.sums[row][v]), Floats(), sum);
      });
    });
  }

  const LinearParams& params_;
  int64_t pitch_;
  int64_t width_;
  ScratchLayout layout_;
  ScratchLayout::Array<float> words_;
  ScratchLayout::Array<float> recent_;
  ScratchLayout::Array<float> totals_;
};

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
