// Rows as the gradient of a broadcast operand sees them: the axes that it has, and those that it is
// summed over. Every row is one kept row plus one summed row.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "core/rows.h"

namespace ferrule {

template <int kOperands>
struct SummedRows {
  // Two more offsets follow the operands': in the gradient, and the row's row-major number.
  static constexpr int kTarget = kOperands;
  static constexpr int kNumber = kOperands + 1;
  static constexpr int kOffsets = kOperands + 2;

  // `rows`, in their own order, as either kind of row.
  static Rows<kOffsets> Numbered(const Rows<kOperands>& rows) {
    Rows<kOffsets> numbered;
    for (int axis = 0; axis < rows.rank; ++axis) {
      typename Rows<kOffsets>::Axis own = {rows.axes[axis].length, {}};
      for (int i = 0; i < kOperands; ++i) own.strides[i] = rows.axes[axis].strides[i];
      own.strides[kNumber] = numbered.count;
      numbered.AddOuter(own);
    }
    numbered.count = rows.count;
    return numbered;
  }

  Operand operand() const { return {data, dtype, stride}; }

  Rows<kOffsets> kept;
  Rows<kOffsets> summed;  // With a count of 0, the gradient is all zeros.
  int64_t length;
  std::byte* data;  // Null if it is not wanted.
  DType dtype = FERRULE_F32;
  int64_t stride;
};

}  // namespace ferrule
