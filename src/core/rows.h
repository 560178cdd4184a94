// The outer axes of several same-shaped operands, folded into one numbered sequence of rows.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "ferrule/ferrule.h"

namespace ferrule {

template <int kOperands>
struct Rows {
  struct Axis {
    int64_t length;
    int64_t strides[kOperands];
  };

  // Adds an axis outside those so far, merging it where every operand allows.
  void AddOuter(const Axis& axis) {
    if (axis.length == 1) return;
    if (count == 1) {
      axes[0] = axis;
    } else if (Continues(axes[rank - 1], axis)) {
      axes[rank - 1].length *= axis.length;
    } else {
      axes[rank++] = axis;
    }
    count *= axis.length;
  }

  // Where a row starts in each operand, in elements.
  FERRULE_HOST_DEVICE void Locate(int64_t row, int64_t (&offsets)[kOperands]) const {
    for (int64_t& offset : offsets) offset = 0;
    for (int axis = 0; axis < rank; ++axis) {
      int64_t index = row;
      if (axis + 1 < rank) {
        row /= axes[axis].length;
        index -= row * axes[axis].length;
      }
      for (int operand = 0; operand < kOperands; ++operand) {
        offsets[operand] += index * axes[axis].strides[operand];
      }
    }
  }

  // The axis along which consecutive rows lie.
  FERRULE_HOST_DEVICE const Axis& inner() const { return axes[0]; }

  Rows() { axes[0] = {1, {}}; }

  int64_t count = 1;
  int rank = 1;
  Axis axes[FERRULE_MAX_RANK];  // Innermost first.

 private:
  static bool Continues(const Axis& inner, const Axis& outer) {
    for (int operand = 0; operand < kOperands; ++operand) {
      if (outer.strides[operand] != inner.strides[operand] * inner.length) return false;
    }
    return true;
  }
};

}  // namespace ferrule
