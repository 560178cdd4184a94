// With few rows the weight is read once, as dot products.
#if defined(FERRULE_LINEAR_CPU_FEW_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_LINEAR_CPU_FEW_ROWS_INL_H_
#undef FERRULE_LINEAR_CPU_FEW_ROWS_INL_H_
#else
#define FERRULE_LINEAR_CPU_FEW_ROWS_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/dots-inl.h"
#include "backends/cpu/matrix-inl.h"
#include "ops/linear/cpu_operands-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

template <class T>
class FewRows {
 public:
  static constexpr int64_t kMostRows = 3 * kMostDotRows;

  static bool Suits(const LinearParams& params) {
    constexpr int64_t kWordsInCache = 1 << 16;
    const int64_t rows = params.rows.count;
    // Adding up the lanes of a dot product costs as much as a few steps of it.
    const bool is_deep = params.depth >= rows * kFloats;
    return rows <= 8 || (rows <= kMostRows && is_deep && rows * Pitch(params) <= kWordsInCache);
  }

  explicit FewRows(const LinearParams& params)
      : params_(params),
        words_(layout_.Add<float>(params.rows.count * Pitch(params))),
        staging_(layout_.Add<T>(params.weight.stride == 1 ? 0 : kWidth * params.depth)) {
    const int64_t most = std::max<int64_t>(kSliceWords / params.rows.count, 256) * kPerWord<T>;
    slice_ = SliceOf(params.depth, most);
    rows_ahead_ = params.rows.count > kMostDotRows
                      ? kFloats
                      : 4 + kBytesAhead / (params.depth * sizeof(T) + 1);
  }

  Job job() const {
    return {.items = CeilDiv(params_.columns, kWidth),
            .item_cost = kWidth * (params_.depth * (params_.rows.count + 4) / 64 + 8),
            .worker_bytes = layout_.bytes()};
  }

  void Work(Worker& worker) const {
    float* words = words_.In(worker.scratch());
    for (int64_t row = 0; row < params_.rows.count; ++row) {
      StageWords<T>(RowOf(params_, LinearParams::kX, row), params_.depth,
                    words + row * Pitch(params_));
    }
    worker.ForEachItem([&](int64_t item)
                           HWY_ATTR { Run({params_, item * kWidth, kWidth}, worker.scratch()); });
  }

 private:
  static constexpr int64_t kWidth = 16;
  // Of x at once, so that it stays in the first-level cache and only weights miss that.
  static constexpr int64_t kSliceWords = 6144;
  static constexpr int64_t kBytesAhead = 4096;  // Past the rows of the tile in hand.

  // The extra line keeps rows of a power-of-two length out of each other's cache sets.
  static int64_t Pitch(const LinearParams& params) {
    return WordPitch<T>(params.depth) + kCacheLine / sizeof(float);
  }

  void Run(const Columns<T>& columns, std::byte* scratch) const {
    const int64_t rows = params_.rows.count;
    const Matrix weight = Gather(WeightOf(params_).At(columns.first, 0), columns.count,
                                 params_.depth, reinterpret_cast<std::byte*>(staging_.In(scratch)));
    const std::byte* starts[kWidth];
    ListRows(weight, columns.count, kWidth, starts);
    HWY_ALIGN float sums[(kMostRows + 1) * kWidth];  // Write reads pairs of vectors.
    HWY_ALIGN float more[kMostRows * kWidth];
    std::fill_n(sums, rows * kWidth, 0);
    for (int64_t begin = 0; begin < params_.depth; begin += slice_) {
      const RowList list = {starts, begin * int64_t{sizeof(T)}};
      for (int64_t first = 0; first < kWidth; first += kFloats) {
        TakeDots<T>({.words = words_.In(scratch) + begin / kPerWord<T>,
                     .pitch = Pitch(params_),
                     .rows = rows,
                     .depth = std::min(slice_, params_.depth - begin),
                     .many = list.From(first),
                     .ahead = After(weight, first, begin),
                     .sums = more + first,
                     .sums_pitch = kWidth});
      }
      for (int64_t i = 0; i < rows * kWidth; i += kFloats) {
        hn::Store(hn::Add(hn::Load(Floats(), sums + i), hn::Load(Floats(), more + i)), Floats(),
                  sums + i);
      }
    }
    columns.Write(0, rows, sums, kWidth);
  }

  // What follows a row: later rows of its slice, the next slice, or the next item's first.
  RowsAhead After(const Matrix& weight, int64_t row, int64_t begin) const {
    const int64_t row_bytes = weight.row_stride * sizeof(T);
    const bool is_sliced = slice_ < params_.depth;
    row += is_sliced ? kFloats : rows_ahead_;
    if (row == kWidth && begin + slice_ < params_.depth) {
      return {weight.Address<T>(0) + (begin + slice_) * sizeof(T), row_bytes, sizeof(T), false};
    }
    return {weight.Address<T>(row) + (row < kWidth ? begin * sizeof(T) : 0), row_bytes, sizeof(T),
            !is_sliced && weight.row_stride == params_.depth};
  }

  const LinearParams& params_;
  int64_t slice_;  // Of depth, in elements.
  int64_t rows_ahead_;
  ScratchLayout layout_;
  ScratchLayout::Array<float> words_;
  ScratchLayout::Array<T> staging_;
};

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
