// How the CPU's row kernel cuts its work. A block is some consecutive rows; a segment is some of
// their columns; a tile is one segment of one block.
//
// Segments depend on the row length alone, and each has its own maximum and sum, merged in order.
// So a row's bits do not depend on strides or threads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cpu/copy.h"
#include "ops/softmax/softmax.h"

namespace ferrule::cpu {

struct RowBlock {
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t offsets[SoftmaxParams::kRoles];
};

// The most that a thread holds between passes. Longer rows are exponentiated twice instead.
inline constexpr int64_t kMostKeptBytes = int64_t{4} << 20;

class RowPlan {
 public:
  using Role = SoftmaxParams::Role;

  RowPlan(const SoftmaxParams& softmax, int64_t lanes) : params(softmax) {
    if (params.length > kLongestSegment) {
      const int64_t even_share = CeilDiv(params.length, CeilDiv(params.length, kLongestSegment));
      segment_length = RoundUp(even_share, kSegmentMultiple);
      segments = CeilDiv(params.length, segment_length);
    }
    pitch = RoundUp(segment_length, lanes);
    const int64_t run = params.rows.inner().length;
    if (run > 1) {
      block_rows = std::clamp<int64_t>(std::max(kTileElements / pitch, RowsInCacheLine()), 1, run);
      blocks_per_run = CeilDiv(run, block_rows);
      blocks = params.rows.count / run * blocks_per_run;
    }
  }

  // Blocks stay within one run of the innermost axis, so their rows are evenly spaced.
  RowBlock Block(int64_t index) const {
    const int64_t run = params.rows.inner().length;
    const int64_t runs_before = index < blocks_per_run ? 0 : index / blocks_per_run;
    const int64_t start = (index - runs_before * blocks_per_run) * block_rows;
    RowBlock block;
    block.first_row = runs_before * run + start;
    block.rows = std::min(block_rows, run - start);
    params.rows.Locate(block.first_row, block.offsets);
    return block;
  }

  int64_t Columns(int64_t segment) const {
    return std::min(segment_length, params.length - segment * segment_length);
  }

  bool Has(Role role) const { return params.operands[role].data != nullptr; }

  Matrix Operand(Role role) const {
    const SoftmaxParams::Operand& operand = params.operands[role];
    return {operand.data, operand.dtype, params.rows.inner().strides[role], operand.stride};
  }

  Matrix TileOf(Role role, const RowBlock& block, int64_t segment) const {
    Matrix matrix = Operand(role);
    matrix.data += block.offsets[role] * SizeOf(matrix.dtype);
    return matrix.At(0, segment * segment_length);
  }

  int64_t tile_elements() const { return block_rows * pitch; }

  const SoftmaxParams& params;
  int64_t segment_length = params.length;
  int64_t segments = 1;
  int64_t pitch;
  int64_t block_rows = 1;
  int64_t blocks_per_run = 1;
  int64_t blocks = 1;

 private:
  static constexpr int64_t kTileElements = 2048;
  static constexpr int64_t kLongestSegment = 2048;
  static constexpr int64_t kSegmentMultiple = 128;

  // A transposed operand is read or written in whole cache lines only if a block has this many.
  int64_t RowsInCacheLine() const {
    int64_t rows = 1;
    for (int role = 0; role < SoftmaxParams::kRoles; ++role) {
      const Matrix matrix = Operand(static_cast<Role>(role));
      if (matrix.is_transposed()) rows = std::max(rows, 64 / SizeOf(matrix.dtype));
    }
    return rows;
  }
};

}  // namespace ferrule::cpu
