// A double of the cuBLAS functions that Ferrule calls, with the limits that NVIDIA documents. Its
// sums are exact, so it shows calls and layouts but not the library's rounding.
#include <algorithm>
#include <cstring>
#include <vector>

#include "halves.h"
#include "streams.h"

namespace {

enum Status : uint8_t { kSuccess = 0, kInvalidValue = 7, kNotSupported = 15 };
enum Type : uint8_t { kF32 = 0, kF16 = 2, kBf16 = 14 };

struct Handle {
  int device;
  int math_mode = 0;
  void* stream = nullptr;
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
};

// Column-major.
struct Matrix {
  bool Fits(int rows, int columns) const {
    return leading >= std::max(1, transposed ? columns : rows);
  }

  int64_t Offset(int64_t row, int64_t column) const {
    return transposed ? column + row * leading : row + column * leading;
  }

  float At(int row, int column) const {
    if (type == kF32) return static_cast<float*>(data)[Offset(row, column)];
    return emulator::Widen(static_cast<uint16_t*>(data)[Offset(row, column)], type == kF16);
  }

  void Set(int row, int column, float value) const {
    if (type == kF32) {
      static_cast<float*>(data)[Offset(row, column)] = value;
    } else {
      static_cast<uint16_t*>(data)[Offset(row, column)] = emulator::Round(value, type == kF16);
    }
  }

  void* data;
  int type;
  int leading;
  bool transposed;
};

// Products of f32 are exact in f64.
__attribute__((no_sanitize("address", "undefined"))) double Dot(const float* a, const float* b, int count) {
  double sum = 0;
  for (int i = 0; i < count; ++i) sum += double{a[i]} * b[i];
  return sum;
}

void Multiply(int m, int n, int k, float alpha, Matrix a, Matrix b, float beta, Matrix c) {
  std::vector<float> rows(static_cast<size_t>(m) * k);
  std::vector<float> column(k);
  for (int i = 0; i < m; ++i) {
    for (int l = 0; l < k; ++l) rows[static_cast<size_t>(i) * k + l] = a.At(i, l);
  }
  for (int j = 0; j < n; ++j) {
    for (int l = 0; l < k; ++l) column[l] = b.At(l, j);
    for (int i = 0; i < m; ++i) {
      const double sum = alpha * Dot(&rows[static_cast<size_t>(i) * k], column.data(), k);
      c.Set(i, j, static_cast<float>(beta == 0 ? sum : sum + beta * c.At(i, j)));
    }
  }
}

}  // namespace

extern "C" {

FERRULE_API int ferrule_blasCreate(Handle** handle) {
  *handle = new Handle{ferrule_emulator_current_device()};
  return kSuccess;
}

FERRULE_API int ferrule_blasSetMathMode(Handle* handle, int mode) {
  handle->math_mode = mode;
  return kSuccess;
}

FERRULE_API int ferrule_blasSetStream(Handle* handle, void* stream) {
  *handle = {handle->device, handle->math_mode, stream};
  return kSuccess;
}

FERRULE_API int ferrule_blasSetWorkspace(Handle* handle, void* workspace, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(workspace) % 256 != 0) return kInvalidValue;
  handle->workspace = workspace;
  handle->workspace_bytes = bytes;
  return kSuccess;
}

FERRULE_API int ferrule_blasGemmEx(Handle* handle, int a_op, int b_op, int m, int n, int k,
                                   const float* alpha, void* a_data, int a_type, int lda,
                                   void* b_data, int b_type, int ldb, const float* beta,
                                   void* c_data, int c_type, int ldc, int compute, int algorithm) {
  const Matrix a = {a_data, a_type, lda, a_op != 0};
  const Matrix b = {b_data, b_type, ldb, b_op != 0};
  const Matrix c = {c_data, c_type, ldc, false};
  if (handle->device != ferrule_emulator_current_device() || std::min({m, n, k}) < 0 ||
      !a.Fits(m, k) || !b.Fits(k, n) || !c.Fits(m, n)) {
    return kInvalidValue;
  }
  // Also what the real one allows, but would lose digits by, or allocate in a graph for.
  if (a_type != b_type || (c_type != a_type && c_type != kF32) || compute != 68 || algorithm != -1 ||
      handle->math_mode != 16 || handle->workspace == nullptr) {
    return kNotSupported;
  }
  const auto run = [=, own = *handle, gain = *alpha, kept = *beta](int64_t, void*) {
    std::memset(own.workspace, 0, own.workspace_bytes);
    Multiply(m, n, k, gain, a, b, kept, c);
  };
  return emulator::Enqueue(handle->stream, {1, 1, 1, 1, run}, 1, 0);
}

}  // extern "C"
