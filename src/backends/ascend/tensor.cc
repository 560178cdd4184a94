#include "backends/ascend/tensor.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "core/error.h"

namespace ferrule::ascend {
namespace {

aclDataType VendorType(const char* name, DType dtype) {
  switch (dtype) {
    case FERRULE_F32:
      return ACL_FLOAT;
    case FERRULE_F16:
      return ACL_FLOAT16;
    case FERRULE_BF16:
      return ACL_BF16;
    case FERRULE_I32:
      return ACL_INT32;
    case FERRULE_I64:
      return ACL_INT64;
    case FERRULE_U8:
    case FERRULE_FP8_E4M3:
    case FERRULE_FP8_E5M2:
      return ACL_INT8;  // See fp8.h.
    default:            // Validation lets no other type through.
      Refuse(FERRULE_UNSUPPORTED, name, " has type float64, which Ascend's cores do not have");
  }
}

}  // namespace

int64_t SizeOf(aclDataType dtype) {
  switch (dtype) {
    case ACL_INT64:
      return 8;
    case ACL_FLOAT:
    case ACL_INT32:
      return 4;
    case ACL_FLOAT16:
    case ACL_BF16:
    case ACL_INT16:
      return 2;
    default:
      return 1;
  }
}

int64_t Product(const Shape& shape) {
  return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

Shape DenseStrides(const Shape& shape) {
  Shape strides(shape.size());
  std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), int64_t{1},
                      std::multiplies());
  return strides;
}

int64_t Tensor::span() const {
  int64_t last = 0;
  for (int64_t axis = 0; axis < rank(); ++axis) last += (shape[axis] - 1) * strides[axis];
  return last + 1;
}

bool Tensor::IsDense() const {
  const Shape dense = DenseStrides(shape);
  for (int64_t axis = 0; axis < rank(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != dense[axis]) return false;
  }
  return true;
}

Tensor Tensor::Reshaped(const Shape& new_shape) const {
  return {data, dtype, new_shape, DenseStrides(new_shape), lease};
}

Tensor Tensor::Permuted(const Shape& axes) const {
  Tensor view = *this;
  for (int64_t axis = 0; axis < rank(); ++axis) {
    view.shape[axis] = shape[axes[axis]];
    view.strides[axis] = strides[axes[axis]];
  }
  return view;
}

Tensor Tensor::Reinterpreted(aclDataType new_dtype) const {
  Tensor view = *this;
  view.dtype = new_dtype;
  if (SizeOf(new_dtype) == SizeOf(dtype)) return view;
  view.shape.back() = shape.back() * SizeOf(dtype) / SizeOf(new_dtype);
  return view.Reshaped(view.shape);
}

Tensor Tensor::Sliced(int64_t axis, int64_t start, int64_t length) const {
  Tensor view = *this;
  view.data += start * strides[axis] * SizeOf(dtype);
  view.shape[axis] = std::min(length, shape[axis] - start);
  return view;
}

Tensor Tensor::Unexpanded() const {
  Tensor view = *this;
  for (int64_t axis = 0; axis < rank(); ++axis) {
    if (strides[axis] == 0) view.shape[axis] = 1;
  }
  return view;
}

Tensor Argument(const char* name, const void* data, DType dtype, Shape shape, Shape strides) {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && strides[axis] < 0) {
      Refuse(FERRULE_UNSUPPORTED, name, " has a negative stride, which Ascend's tensors cannot");
    }
  }
  return {static_cast<std::byte*>(const_cast<void*>(data)), VendorType(name, dtype),
          std::move(shape), std::move(strides)};
}

}  // namespace ferrule::ascend
