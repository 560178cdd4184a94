// The one place that handles strides within a row. Kernels work on dense rows, and bring any other
// layout to and from that form a tile at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include "core/dtype.h"
#include "core/rows.h"

namespace ferrule::cpu {

struct Matrix {
  std::byte* data;
  DType dtype;
  int64_t row_stride;  // In elements.
  int64_t stride;      // Within a row.

  bool has_dense_rows() const { return stride == 1; }
  // Whether neighbouring rows share cache lines that neighbouring columns do not.
  bool is_transposed() const {
    return !has_dense_rows() && row_stride != 0 && std::abs(row_stride) < std::abs(stride);
  }
  Matrix At(int64_t row, int64_t column) const {
    return {data + (row * row_stride + column * stride) * SizeOf(dtype), dtype, row_stride, stride};
  }
  template <class T>
  T* Row(int64_t row) const {
    return reinterpret_cast<T*>(data) + row * row_stride;
  }
  // For prefetching, where the row need not exist.
  template <class T>
  uintptr_t Address(int64_t row) const {
    return reinterpret_cast<uintptr_t>(data) + row * row_stride * sizeof(T);
  }
};

// An operand's rows from `offset` on.
inline Matrix RowOf(const Operand& operand, int64_t offset, int64_t row_stride = 0) {
  return {operand.data + offset * SizeOf(operand.dtype), operand.dtype, row_stride, operand.stride};
}

// The two have one element size and do not overlap.
void CopyMatrix(const Matrix& from, const Matrix& to, int64_t rows, int64_t columns);

// `matrix` if its rows are dense, and otherwise a place in `staging` for a dense stand-in.
inline Matrix DenseStandIn(const Matrix& matrix, int64_t columns, std::byte* staging) {
  const bool dense = matrix.has_dense_rows();
  return {dense ? matrix.data : staging, matrix.dtype, dense ? matrix.row_stride : columns, 1};
}

// The stand-in, filled from `matrix`.
inline Matrix Gather(const Matrix& matrix, int64_t rows, int64_t columns, std::byte* staging) {
  const Matrix dense = DenseStandIn(matrix, columns, staging);
  if (!matrix.has_dense_rows()) CopyMatrix(matrix, dense, rows, columns);
  return dense;
}

// Writes a stand-in back, if there is one.
inline void Scatter(const Matrix& dense, const Matrix& matrix, int64_t rows, int64_t columns) {
  if (!matrix.has_dense_rows()) CopyMatrix(dense, matrix, rows, columns);
}

}  // namespace ferrule::cpu
