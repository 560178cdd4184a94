// The outer axes of several same-shaped operands, folded into one numbered sequence of rows.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "core/portable.h"
#include "ferrule/ferrule.h"

namespace ferrule {

// A tensor as a kernel sees it, beside the Rows that say where each of its rows starts.
struct Operand {
  std::byte* data = nullptr;  // Null if absent.
  DType dtype = FERRULE_F32;
  int64_t stride = 0;  // Along a row.
};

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

  // Where a row starts in each operand, in elements. `divide(n, axis)` is n / that axis's length.
  template <class Divide>
  FERRULE_HOST_DEVICE void Locate(int64_t row, int64_t (&offsets)[kOperands],
                                  const Divide& divide) const {
    for (int64_t& offset : offsets) offset = 0;
    const auto advance = [&](const Axis& axis, int64_t index) {
      for (int operand = 0; operand < kOperands; ++operand) {
        offsets[operand] += index * axis.strides[operand];
      }
    };
    FERRULE_KEEP_LOOP
    for (int axis = 0; axis + 1 < rank; ++axis) {
      const int64_t outer = divide(row, axis);
      advance(axes[axis], row - outer * axes[axis].length);
      row = outer;
    }
    advance(axes[rank - 1], row);
  }

  void Locate(int64_t row, int64_t (&offsets)[kOperands]) const {
    Locate(row, offsets, [this](int64_t n, int axis) { return n / axes[axis].length; });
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
