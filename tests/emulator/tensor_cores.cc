#include "tensor_cores.h"

#include "fibers.h"
#include "halves.h"

namespace emulator {
namespace {

constexpr int kWarp = 32;

struct Loading {
  struct alignas(16) Row {
    uint16_t elements[8];
  };

  const Row* row;
  uint32_t words[4];
};

// Lanes 8i to 8i + 7 name matrix i's rows. Four lanes in turn receive a row, or else a column.
template <bool kTransposed>
void Load(void* const* lanes) {
  Loading::Row rows[kWarp];
  for (int lane = 0; lane < kWarp; ++lane) {
    const Loading::Row* row = static_cast<Loading*>(lanes[lane])->row;
    RequireShared(row, sizeof *row);
    rows[lane] = *row;
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto element = [&](int line, int index) -> uint32_t {
        return kTransposed ? rows[8 * matrix + index].elements[line]
                           : rows[8 * matrix + line].elements[index];
      };
      static_cast<Loading*>(lanes[lane])->words[matrix] =
          element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
    }
  }
}

template <bool kHalf>
void Multiply(void* const* lanes) {
  float a[16][16];
  float b[16][8];
  const auto element = [](const uint32_t* words, int i) {
    return Widen(words[i / 2] >> (i % 2 * 16), kHalf);
  };
  for (int lane = 0; lane < kWarp; ++lane) {
    const auto& own = *static_cast<MatrixOperands*>(lanes[lane]);
    const int group = lane >> 2;
    const int in_group = lane % 4;
    for (int i = 0; i < 8; ++i) {
      const bool upper = i < 2 || (i >= 4 && i < 6);
      a[upper ? group : group + 8][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = element(own.a, i);
    }
    for (int i = 0; i < 4; ++i) b[in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = element(own.b, i);
  }
  float product[16][8] = {};
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int i = 0; i < 4; ++i) {
      static_cast<MatrixOperands*>(lanes[lane])->c[i] +=
          product[(lane >> 2) + (i < 2 ? 0 : 8)][lane % 4 * 2 + (i & 1)];
    }
  }
}

}  // namespace

void LoadMatrices(const void* row, bool transposed, uint32_t (&words)[4]) {
  Loading own = {static_cast<const Loading::Row*>(row), {}};
  WithWarp(transposed ? Load<true> : Load<false>, &own);
  for (int i = 0; i < 4; ++i) words[i] = own.words[i];
}

void MultiplyAdd(MatrixOperands& operands, bool half) {
  WithWarp(half ? Multiply<true> : Multiply<false>, &operands);
}

}  // namespace emulator
