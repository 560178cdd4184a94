#include "backends/cpu/copy.h"

#include <algorithm>
#include <cstring>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/copy.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

template <class T>
HWY_INLINE void CopyRow(const T* from, int64_t from_stride, T* to, int64_t to_stride,
                        int64_t count) {
  const hn::ScalableTag<T> d;
  constexpr int64_t kN = kLanes<decltype(d)>;
  const auto fill = [&](int64_t length, const auto& load) FERRULE_INLINE {
    CoverWithSpans<kN>(length, [&](int64_t i) FERRULE_INLINE { hn::StoreU(load(i), d, to + i); });
  };
  if (to_stride == 1 && from_stride == 1) {
    CopyBytes(from, to, count * sizeof(T));
  } else if (to_stride == 1 && from_stride == -1 && count >= kN) {
    fill(count,
         [&](int64_t i) FERRULE_INLINE { return hn::Reverse(d, hn::LoadU(d, from - i - kN + 1)); });
  } else if (to_stride == 1 && from_stride == 2 && count > kN) {
    // The last element goes alone, as the gap after it may not be readable.
    fill(count - 1, [&](int64_t i) FERRULE_INLINE {
      return hn::ConcatEven(d, hn::LoadU(d, from + 2 * i + kN), hn::LoadU(d, from + 2 * i));
    });
    std::memcpy(to + count - 1, from + 2 * (count - 1), sizeof(T));
  } else {
    HWY_UNROLL(4)
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(to + i * to_stride, from + i * from_stride, sizeof(T));
    }
  }
}

constexpr int kSmallestSquare = 4;

// `from` has dense columns and `to` dense rows. The shorter axis is the inner loop.
template <int kSide, class T>
HWY_NOINLINE void Transpose(const T* from, int64_t from_pitch, T* to, int64_t to_pitch,
                            int64_t rows, int64_t columns) {
  if constexpr (kSide > kSmallestSquare) {
    if (std::min(rows, columns) < kSide) {
      return Transpose<kSide / 2>(from, from_pitch, to, to_pitch, rows, columns);
    }
  }
  const bool rows_outside = rows > columns;
  CoverWithSpans<kSide>(std::max(rows, columns), [&](int64_t outer) FERRULE_INLINE {
    CoverWithSpans<kSide>(std::min(rows, columns), [&](int64_t inner) FERRULE_INLINE {
      const int64_t row = rows_outside ? outer : inner;
      const int64_t column = rows_outside ? inner : outer;
      const hn::FixedTag<T, kSide> d;
      TransposeSquare(
          d,
          [&](int i)
              FERRULE_INLINE { return hn::LoadU(d, from + (column + i) * from_pitch + row); },
          to + row * to_pitch + column, to_pitch);
    });
  });
}

template <class T>
void CopyMatrixOf(Matrix from, Matrix to, int64_t rows, int64_t columns) {
  const auto swap_axes = [&] {
    std::swap(rows, columns);
    std::swap(from.row_stride, from.stride);
    std::swap(to.row_stride, to.stride);
  };
  if (to.row_stride == 1 && to.stride != 1) swap_axes();
  if (from.row_stride == 1 && from.stride != 1 && to.stride == 1 &&
      std::min(rows, columns) >= kSmallestSquare) {
    constexpr int kSide = std::min<int>(kLanes<hn::ScalableTag<T>>, kHas32Registers ? 16 : 8);
    return Transpose<kSide>(from.Row<T>(0), from.stride, to.Row<T>(0), to.row_stride, rows,
                            columns);
  }
  if (from.row_stride == columns * from.stride && to.row_stride == columns * to.stride) {
    columns *= std::exchange(rows, 1);
  } else if (kMasksAreFree && from.stride == 1 && to.stride == 1 &&
             columns < kLanes<hn::ScalableTag<T>>) {
    const hn::ScalableTag<T> d;
    for (int64_t row = 0; row < rows; ++row) {
      hn::StoreN(hn::LoadN(d, from.Row<T>(row), columns), d, to.Row<T>(row), columns);
    }
    return;
  } else if (columns < 8 && rows > columns) {
    swap_axes();
  }
  for (int64_t row = 0; row < rows; ++row) {
    CopyRow(from.Row<T>(row), from.stride, to.Row<T>(row), to.stride, columns);
  }
}

void CopyMatrix(const Matrix& from, const Matrix& to, int64_t rows, int64_t columns) {
  switch (SizeOf(from.dtype)) {
    case 1:
      return CopyMatrixOf<uint8_t>(from, to, rows, columns);
    case 2:
      return CopyMatrixOf<uint16_t>(from, to, rows, columns);
    case 4:
      return CopyMatrixOf<uint32_t>(from, to, rows, columns);
    default:
      return CopyMatrixOf<uint64_t>(from, to, rows, columns);
  }
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

HWY_EXPORT(CopyMatrix);

void CopyMatrix(const Matrix& from, const Matrix& to, int64_t rows, int64_t columns) {
  HWY_DYNAMIC_DISPATCH(CopyMatrix)(from, to, rows, columns);
}

}  // namespace ferrule::cpu
#endif
