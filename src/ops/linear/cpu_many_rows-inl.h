// With many rows, blocks of the weight are packed into panels.
#if defined(FERRULE_LINEAR_CPU_MANY_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_LINEAR_CPU_MANY_ROWS_INL_H_
#undef FERRULE_LINEAR_CPU_MANY_ROWS_INL_H_
#else
#define FERRULE_LINEAR_CPU_MANY_ROWS_INL_H_
#endif

#include <algorithm>
#include <limits>

#include "backends/cpu/matrix-inl.h"
#include "ops/linear/cpu_operands-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

template <class T>
class ManyRows {
 public:
  ManyRows(const Context& context, const LinearParams& params)
      : params_(params),
        slice_(SliceOf(params.depth, kMostWords * kPerWord<T>)),
        slices_(std::max<int64_t>(CeilDiv(params.depth, slice_), 1)),
        reads_x_in_place_(HoldsWords(params)) {
    ChooseBlocks(Team::SizeFor(context, {.items = params.rows.count * params.columns,
                                         .item_cost = params.depth / 128 + 1}));
    panels_ = layout_.Add<float>(width_ * WordPitch<T>(slice_));
    words_ = layout_.Add<float>(kTileRows * WordPitch<T>(slice_));
    sums_ = layout_.Add<float>((slices_ > 1 ? height_ : kTileRows) * width_);
    staging_ = layout_.Add<T>(params.weight.stride == 1 ? 0 : kFloats * slice_);
    std::fill_n(ones_, kPanelWidth, 1);
  }

  Job job() const {
    return {.items = items(),
            .item_cost = height_ * width_ * (params_.depth / 128 + 1),
            .worker_bytes = layout_.bytes(),
            .uneven = true};
  }

  void Work(Worker& worker) const {
    worker.ForEachItem([&](int64_t item) HWY_ATTR {
      const int64_t first_row = item / across() * height_;
      const Columns<T> columns(params_, item % across() * width_, width_);
      for (int64_t slice = 0; slice < slices_; ++slice) {
        Run(first_row, std::min(first_row + height_, params_.rows.count), columns, slice,
            worker.scratch());
      }
    });
  }

 private:
  static constexpr int64_t kMostWords = 400;  // Of depth at once, so that panels stay in the cache.

  static constexpr int64_t kMostHeight = 528;

  // Whether x's own rows are evenly spaced, whole words.
  static bool HoldsWords(const LinearParams& params) {
    return std::is_same_v<T, Factor<T>> && params.x.stride == 1 && params.rows.rank == 1 &&
           params.depth % kPerWord<T> == 0 &&
           params.rows.inner().strides[LinearParams::kX] % kPerWord<T> == 0 &&
           reinterpret_cast<uintptr_t>(params.x.data) % sizeof(float) == 0;
  }

  int64_t across() const { return CeilDiv(params_.columns, width_); }
  int64_t items() const { return across() * CeilDiv(params_.rows.count, height_); }

  // Small blocks let threads finish together. But a low one packs weights for few rows, and a
  // narrow one fetches x for few columns.
  void ChooseBlocks(int64_t threads) {
    const int64_t rows = params_.rows.count;
    // A narrow block of dense columns also reads the weight in short pieces.
    const double narrowness = (reads_x_in_place_ ? 4.0 : 12.0) +
                              (HasDenseColumns(params_) ? 1024.0 / static_cast<double>(rows) : 0);
    double least = std::numeric_limits<double>::infinity();
    for (int64_t blocks = CeilDiv(rows, kMostHeight); blocks <= CeilDiv(rows, kMostHeight) * 8;
         blocks *= 2) {
      const auto height = RoundUp<int64_t>(CeilDiv(rows, blocks), kTileRows);
      for (int64_t width = kPanelWidth;
           width <= std::min(kMostColumns, RoundUp(params_.columns, kPanelWidth));
           width += kPanelWidth) {
        const int64_t items = CeilDiv(rows, height) * CeilDiv(params_.columns, width);
        const double idle = static_cast<double>(threads - 1) / static_cast<double>(items);
        const double waste =
            idle + 14.0 / static_cast<double>(height) + narrowness / static_cast<double>(width);
        if (waste >= least) continue;
        least = waste;
        height_ = height;
        width_ = width;
      }
    }
  }

  void Pack(const Columns<T>& columns, int64_t begin, int64_t length, std::byte* scratch) const {
    const int64_t copied =
        HasDenseColumns(params_) ? columns.count / (2 * kFloats) * 2 * kFloats : 0;
    if (copied > 0)
      CopyColumns(WeightOf(params_).At(columns.first, begin), copied, length, scratch);
    for (int64_t first = copied; first < columns.count; first += kFloats) {
      const int64_t count = std::min(kFloats, columns.count - first);
      const Matrix weight = Gather(WeightOf(params_).At(columns.first + first, begin), count,
                                   length, reinterpret_cast<std::byte*>(staging_.In(scratch)));
      const std::byte* starts[kFloats];
      PackColumns<T>(ListRows(weight, count, kFloats, starts), length,
                     PanelAt(first, scratch) + first % kPanelWidth);
    }
  }

  void CopyColumns(const Matrix& weight, int64_t count, int64_t length, std::byte* scratch) const {
    constexpr int64_t kStepsAhead = 16;
    static constexpr T kZeros[kMostColumns] = {};
    for (int64_t step = 0; step < length; step += kPerWord<T>) {
      const T* first = weight.At(0, step).Row<const T>(0);
      const T* rows[] = {first, step + 1 < length ? first + weight.stride : kZeros};
      for (int64_t i = 0; i < kPerWord<T>; ++i) {
        PrefetchBytes(
            reinterpret_cast<uintptr_t>(first) + (kStepsAhead + i) * weight.stride * sizeof(T),
            count * sizeof(T));
      }
      for (int64_t column = 0; column < count; column += 2 * kFloats) {
        StorePair(
            Floats(), LoadColumnWords(rows, column),
            PanelAt(column, scratch) + step / kPerWord<T> * kPanelWidth + column % kPanelWidth);
      }
    }
  }

  float* PanelAt(int64_t column, std::byte* scratch) const {
    return panels_.In(scratch) + column / kPanelWidth * kPanelWidth * WordPitch<T>(slice_);
  }

  // The weights that are packed next, if this worker goes on in order.
  Upcoming After(const Columns<T>& columns, int64_t slice, const std::byte** starts) const {
    const bool is_last = slice + 1 == slices_;
    const int64_t first = is_last ? columns.first + width_ : columns.first;
    const int64_t count = std::min(width_, params_.columns - first);
    if (count <= 0 || params_.weight.stride != 1) return {};
    const Matrix weight = WeightOf(params_).At(first, is_last ? 0 : (slice + 1) * slice_);
    return Upcoming::Of(ListRows(weight, count, count, starts), count, slice_ * sizeof(T));
  }

  void Run(int64_t first_row, int64_t end_row, const Columns<T>& columns, int64_t slice,
           std::byte* scratch) const {
    const int64_t begin = slice * slice_;
    const int64_t length = std::min(slice_, params_.depth - begin);
    Pack(columns, begin, length, scratch);
    const std::byte* starts[kMostColumns];
    Upcoming upcoming = After(columns, slice, starts);
    for (int64_t row = first_row; row < end_row; row += kTileRows) {
      const int64_t rows = std::min<int64_t>(kTileRows, end_row - row);
      Product product = {.words = words_.In(scratch),
                         .row_stride = WordPitch<T>(slice_),
                         .depth_stride = 1,
                         .depth = CeilDiv(length, kPerWord<T>),
                         .sums_pitch = width_,
                         .kept = slice > 0 ? ones_ : nullptr};
      if (reads_x_in_place_) {
        const Matrix x = RowOf(params_, LinearParams::kX, row).At(0, begin);
        product.words = x.Row<const float>(0);
        product.row_stride = x.row_stride / kPerWord<T>;
      } else {
        for (int64_t i = 0; i < rows; ++i) {
          StageWords<T>(RowOf(params_, LinearParams::kX, row + i).At(0, begin), length,
                        words_.In(scratch) + i * product.row_stride);
        }
      }
      float* sums = sums_.In(scratch) + (slices_ > 1 ? (row - first_row) * width_ : 0);
      for (int64_t first = 0; first < columns.count; first += kPanelWidth) {
        product.panel = PanelAt(first, scratch);
        product.sums = sums + first;
        Multiply<Factor<T>>(product, rows, std::min(kPanelWidth, columns.count - first), upcoming);
      }
      if (slice + 1 == slices_) columns.Write(row, rows, sums, width_);
    }
  }

  const LinearParams& params_;
  int64_t slice_;  // Of depth, in elements.
  int64_t slices_;
  bool reads_x_in_place_;
  int64_t height_ = 0;  // Of an item.
  int64_t width_ = 0;
  ScratchLayout layout_;
  ScratchLayout::Array<float> panels_;
  ScratchLayout::Array<float> words_;
  ScratchLayout::Array<float> sums_;
  ScratchLayout::Array<T> staging_;
  HWY_ALIGN float ones_[kPanelWidth];
};

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
