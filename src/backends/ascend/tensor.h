// A view of device memory, which the host describes and never reads.
#pragma once

#include <acl/acl.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/dtype.h"
#include "core/rows.h"

namespace ferrule::ascend {

using Shape = std::vector<int64_t>;

int64_t SizeOf(aclDataType dtype);
int64_t Product(const Shape& shape);
Shape DenseStrides(const Shape& shape);

struct Tensor {
  int64_t rank() const { return std::ssize(shape); }
  int64_t elements() const { return Product(shape); }
  // The elements from the first to the last, with the gaps between them.
  int64_t span() const;
  bool IsDense() const;

  // Only of a dense tensor.
  Tensor Reshaped(const Shape& new_shape) const;
  Tensor Flat() const { return Reshaped({elements()}); }
  // Its axis `i` is this one's `axes[i]`.
  Tensor Permuted(const Shape& axes) const;
  // The same bytes. A type of another size needs a dense tensor, and changes its last length.
  Tensor Reinterpreted(aclDataType new_dtype) const;
  // At most `length` steps of an axis.
  Tensor Sliced(int64_t axis, int64_t start, int64_t length) const;
  // With a length of 1 on each axis that only repeats, which the vendor would otherwise fill out.
  Tensor Unexpanded() const;

  std::byte* data;
  aclDataType dtype;
  Shape shape;
  Shape strides;
  std::shared_ptr<void> lease;  // Scratch is reused once no view of it is left.
};

// One of the call's own tensors. Refuses what the hardware cannot take.
Tensor Argument(const char* name, const void* data, DType dtype, Shape shape, Shape strides);

// Likewise, with the folded rows as its outer axes, and then `shape`.
template <int kOperands>
Tensor Argument(const char* name, const void* data, DType dtype, const Rows<kOperands>& rows,
                int operand, Shape shape, Shape strides) {
  for (int axis = 0; axis < rows.rank; ++axis) {
    shape.insert(shape.begin(), rows.axes[axis].length);
    strides.insert(strides.begin(), rows.axes[axis].strides[operand]);
  }
  return Argument(name, data, dtype, std::move(shape), std::move(strides));
}

}  // namespace ferrule::ascend
