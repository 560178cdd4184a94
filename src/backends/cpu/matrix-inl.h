// The register-tiled matrix product. One factor is read a word at a time from where it lies. The
// other is a panel: for each step of depth, a word from each of its columns.
#if defined(FERRULE_CPU_MATRIX_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_MATRIX_INL_H_
#undef FERRULE_CPU_MATRIX_INL_H_
#else
#define FERRULE_CPU_MATRIX_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/transpose-inl.h"
#include "backends/cpu/words-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

inline constexpr int kTileRows = 6;
inline constexpr int kPanelVectors = kHas32Registers ? 4 : 2;
inline constexpr int64_t kPanelWidth = kPanelVectors * kFloats;

template <class T, int kRows, int kVectors>
struct RegisterTile {
  HWY_INLINE RegisterTile() {
    ForEach([&](int row, int v) FERRULE_INLINE { sums[row][v] = hn::Zero(Floats()); });
  }

  // One step of depth: the outer product of a word from each row with a word from each column.
  HWY_INLINE void Add(const float* words, int64_t row_stride,
                      const FloatVector (&columns)[kVectors]) {
    ForEach([&](int row, int v) FERRULE_INLINE {
      sums[row][v] =
          MulAddWords<T>(hn::Set(Floats(), words[row * row_stride]), columns[v], sums[row][v]);
    });
  }

  template <class Visit>
  static HWY_INLINE void ForEach(const Visit& visit) {
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row) {
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) visit(row, v);
    }
  }

  FloatVector sums[kRows][kVectors];
};

// Rows that will be wanted next. Products prefetch them, a line for each step of depth.
struct Upcoming {
  HWY_INLINE void FetchLine() {
    PrefetchBytes(rows.Address(0) + fetched, 1);
    fetched += kCacheLine;
    if (fetched >= row_lines * kCacheLine) {
      fetched = 0;
      ++rows.starts;
    }
  }

  static Upcoming Of(RowList rows, int64_t count, int64_t row_bytes) {
    const int64_t skew = count > 0 ? rows.Address(0) % kCacheLine : 0;
    const int64_t lines = CeilDiv(skew + row_bytes, kCacheLine);
    return {rows, lines, count * lines};
  }

  RowList rows;
  int64_t row_lines;
  int64_t lines_left;
  int64_t fetched = 0;
};

struct Product {
  const float* words;
  int64_t row_stride;  // These two in words.
  int64_t depth_stride;
  const float* panel;
  int64_t depth;  // In words.
  float* sums;
  int64_t sums_pitch;
  const float* kept;  // What multiplies each column's earlier sums. Null if there are none.
};

template <class T, int kRows, int kVectors>
HWY_NOINLINE void MultiplyTile(const Product& product, int64_t first_row, Upcoming& upcoming) {
  const Floats d;
  RegisterTile<T, kRows, kVectors> tile;
  const float* words = product.words + first_row * product.row_stride;
  const float* panel = product.panel;
  const int64_t row_stride = product.row_stride;
  const int64_t depth_stride = product.depth_stride;
  const auto step = [&] FERRULE_INLINE {
    FloatVector columns[kVectors];
    for (int v = 0; v < kVectors; ++v) columns[v] = hn::Load(d, panel + v * kFloats);
    tile.Add(words, row_stride, columns);
    words += depth_stride;
    panel += kPanelWidth;
  };
  Upcoming next = upcoming;
  const int64_t fetching = std::min(product.depth, next.lines_left);
  for (int64_t i = 0; i < fetching; ++i) {
    next.FetchLine();
    step();
  }
  next.lines_left -= fetching;
  upcoming = next;
  for (int64_t i = fetching; i < product.depth; ++i) step();

  const int64_t pitch = product.sums_pitch;
  float* sums = product.sums + first_row * pitch;
  if (const float* kept = product.kept; kept != nullptr) {
    tile.ForEach([&](int row, int v) FERRULE_INLINE {
      tile.sums[row][v] = hn::MulAdd(hn::Load(d, sums + row * pitch + v * kFloats),
                                     hn::Load(d, kept + v * kFloats), tile.sums[row][v]);
    });
  }
  tile.ForEach([&](int row, int v) FERRULE_INLINE {
    hn::Store(tile.sums[row][v], d, sums + row * pitch + v * kFloats);
  });
}

// Multiplies any number of rows by the panel's first `columns`, rounded up to whole vectors.
template <class T>
HWY_NOINLINE void Multiply(const Product& product, int64_t rows, int64_t columns,
                           Upcoming& upcoming) {
  WithCount<kPanelVectors>(CeilDiv(columns, kFloats), [&](auto vectors) FERRULE_INLINE {
    for (int64_t first = 0; first < rows;) {
      const int64_t left = rows - first;
      // A last tile of one or two rows would have too few sums to hide their latency.
      const int64_t count =
          left > kTileRows && left <= kTileRows + 2 ? 4 : std::min<int64_t>(left, kTileRows);
      WithCount<kTileRows>(count, [&](auto constant) FERRULE_INLINE {
        MultiplyTile<Factor<T>, constant, decltype(vectors)::value>(product, first, upcoming);
      });
      first += count;
    }
  });
}

// Makes kFloats dense rows into as many columns of a panel, padded with zeros to whole vectors.
template <class T>
HWY_NOINLINE void PackColumns(const RowList rows, int64_t length, float* panel) {
  int64_t i = 0;
  for (; i + kPerVector<T> <= length; i += kPerVector<T>, panel += kFloats * kPanelWidth) {
    TransposeSquare(
        Floats(), [&](int row) FERRULE_INLINE { return LoadWords(rows.Row<T>(row) + i); }, panel,
        kPanelWidth);
  }
  if (i == length) return;
  HWY_ALIGN float last[kFloats][kFloats];
  HWY_UNROLL(1)
  for (int row = 0; row < kFloats; ++row) {
    hn::Store(LoadWords(rows.Row<T>(row) + i, length - i), Floats(), last[row]);
  }
  TransposeSquare(
      Floats(), [&](int row) FERRULE_INLINE { return hn::Load(Floats(), last[row]); }, panel,
      kPanelWidth);
}

// Lists `count` rows of a matrix, and then its last again until there are `listed`.
inline RowList ListRows(const Matrix& matrix, int64_t count, int64_t listed,
                        const std::byte** starts) {
  const int64_t row_bytes = matrix.row_stride * SizeOf(matrix.dtype);
  for (int64_t row = 0; row < listed; ++row)
    starts[row] = matrix.data + std::min(row, count - 1) * row_bytes;
  return {starts, 0};
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
