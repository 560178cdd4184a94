// Cuts rows into the blocks that threads take. A block stays within one run of the innermost axis,
// so its rows are evenly spaced in every operand.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <span>

#include "core/rows.h"

namespace ferrule::cpu {

// If an operand is strided along its rows, its neighbours in memory may lie along an outer axis.
// Returns the rows in an order whose blocks run along that axis.
template <int kOperands>
Rows<kOperands> InCacheOrder(Rows<kOperands> rows, std::span<const Operand> operands,
                             int64_t length) {
  constexpr int64_t kFewest = 8;  // Shorter rows or runs would waste the other operands' lines.
  const auto strided = std::ranges::find_if(
      operands, [](const Operand& operand) { return std::abs(operand.stride) > 1; });
  if (strided == operands.end() || length < kFewest) return rows;
  const auto distance = [&](const auto& axis) {
    const int64_t stride = std::abs(axis.strides[strided - operands.begin()]);
    return stride == 0 || axis.length < kFewest ? std::abs(strided->stride)
                                                : std::min(stride, std::abs(strided->stride));
  };
  auto* closest = std::ranges::min_element(rows.axes, rows.axes + rows.rank, {}, distance);
  std::rotate(rows.axes, closest, closest + 1);
  return rows;
}

template <int kOperands>
class RowBlocks {
 public:
  struct Block {
    int64_t first_row = 0;
    int64_t rows = 0;
    int64_t offsets[kOperands];
  };

  RowBlocks(const Rows<kOperands>& rows, int64_t most_rows)
      : rows_(rows),
        run_(rows.inner().length),
        block_rows_(std::min(run_, most_rows)),
        count_(rows.count > 0 ? 1 : 0) {
    if (rows.count <= block_rows_) return;  // Spares small calls the divisions.
    per_run_ = CeilDiv(run_, block_rows_);
    count_ = rows.count / run_ * per_run_;
  }

  int64_t count() const { return count_; }
  int64_t most_rows() const { return block_rows_; }

  Block operator[](int64_t index) const {
    const int64_t runs_before = index < per_run_ ? 0 : index / per_run_;
    const int64_t start = (index - runs_before * per_run_) * block_rows_;
    Block block;
    block.first_row = runs_before * run_ + start;
    block.rows = std::min(block_rows_, run_ - start);
    rows_.Locate(block.first_row, block.offsets);
    return block;
  }

 private:
  const Rows<kOperands>& rows_;
  int64_t run_;
  int64_t block_rows_;
  int64_t per_run_ = 1;
  int64_t count_;
};

}  // namespace ferrule::cpu
