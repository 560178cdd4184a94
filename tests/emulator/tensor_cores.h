// NVIDIA's warp-wide matrix instructions, from the fragment layouts that the PTX manual gives.
#pragma once

#include <cstdint>

namespace emulator {

// ldmatrix.m8n8.x4.b16
void LoadMatrices(const void* row, bool transposed, uint32_t (&words)[4]);

// mma.m16n8k16.row.col with f32 sums.
struct MatrixOperands {
  uint32_t a[4];
  uint32_t b[2];
  float c[4];
};
void MultiplyAdd(MatrixOperands& operands, bool half);

}  // namespace emulator
