#include "backends/ascend/operators.h"

#include <aclnnop/aclnn_add.h>
#include <aclnnop/aclnn_amax.h>
#include <aclnnop/aclnn_arange.h>
#include <aclnnop/aclnn_clamp.h>
#include <aclnnop/aclnn_copy.h>
#include <aclnnop/aclnn_div.h>
#include <aclnnop/aclnn_eq_scalar.h>
#include <aclnnop/aclnn_fill_scalar.h>
#include <aclnnop/aclnn_floor_divide.h>
#include <aclnnop/aclnn_ge_scalar.h>
#include <aclnnop/aclnn_index_select.h>
#include <aclnnop/aclnn_masked_fill_scalar.h>
#include <aclnnop/aclnn_mul.h>
#include <aclnnop/aclnn_ne_tensor.h>
#include <aclnnop/aclnn_reduce_sum.h>
#include <aclnnop/aclnn_s_where.h>

#include <algorithm>
#include <span>

namespace ferrule::ascend {
namespace {

Tensor EmptyResult(Plan& plan, const Tensor& a, const Tensor& b) {
  auto [shorter, shape] =
      a.rank() < b.rank() ? std::pair(a.shape, b.shape) : std::pair(b.shape, a.shape);
  const auto shared = shape.end() - std::ssize(shorter);
  std::ranges::transform(shorter, std::span(shared, shape.end()), shared, std::ranges::max);
  return plan.Empty(shape, a.dtype == b.dtype || b.dtype == ACL_BOOL ? a.dtype : ACL_FLOAT);
}

Shape Reduced(Shape shape, const Shape& axes) {
  for (const int64_t axis : axes) shape[axis] = 1;
  return shape;
}

}  // namespace

void Copy(Plan& plan, const Tensor& to, const Tensor& from) {
  FERRULE_ACLNN(plan, InplaceCopy, to, from);
}

Tensor Clone(Plan& plan, const Tensor& x, aclDataType dtype) {
  Tensor out = plan.Empty(x.shape, dtype);
  Copy(plan, out, x);
  return out;
}

Tensor Dense(Plan& plan, const Tensor& x, aclDataType dtype) {
  return x.dtype == dtype && x.IsDense() ? x : Clone(plan, x, dtype);
}

Tensor Staging(Plan& plan, const Tensor& target, aclDataType dtype, const Tensor& source) {
  const bool direct = target.dtype == dtype && target.IsDense() && target.data != source.data;
  return direct ? target : plan.Empty(target.shape, dtype);
}

void Deliver(Plan& plan, const Tensor& target, const Tensor& result) {
  if (result.data != target.data) Copy(plan, target, result.Reshaped(target.shape));
}

void Fill(Plan& plan, const Tensor& x, Scalar value) {
  FERRULE_ACLNN(plan, InplaceFillScalar, x, value);
}

void FillWhere(Plan& plan, const Tensor& x, const Tensor& condition, Scalar value) {
  FERRULE_ACLNN(plan, InplaceMaskedFillScalar, x, condition, value);
}

Tensor Full(Plan& plan, const Shape& shape, aclDataType dtype, Scalar value) {
  Tensor out = plan.Empty(shape, dtype);
  Fill(plan, out, value);
  return out;
}

Tensor Multiples(Plan& plan, int64_t count, int64_t step) {
  Tensor out = plan.Empty({count}, ACL_INT64);
  FERRULE_ACLNN(plan, Arange, Scalar(0), Scalar(count * step), Scalar(step), out);
  return out;
}

Tensor SelectRows(Plan& plan, const Tensor& x, const Tensor& indices) {
  Shape shape = x.shape;
  shape[0] = indices.elements();
  Tensor out = plan.Empty(shape, x.dtype);
  FERRULE_ACLNN(plan, IndexSelect, x, /*dim=*/0, indices, out);
  return out;
}

Tensor Add(Plan& plan, const Tensor& a, const Tensor& b, Scalar b_factor) {
  Tensor out = EmptyResult(plan, a, b);
  FERRULE_ACLNN(plan, Add, a, b, b_factor, out);
  return out;
}

void MultiplyInto(Plan& plan, const Tensor& out, const Tensor& a, const Tensor& b) {
  FERRULE_ACLNN(plan, Mul, a, b, out);
}

Tensor Multiply(Plan& plan, const Tensor& a, const Tensor& b) {
  Tensor out = EmptyResult(plan, a, b);
  MultiplyInto(plan, out, a, b);
  return out;
}

Tensor Divide(Plan& plan, const Tensor& a, const Tensor& b) {
  Tensor out = EmptyResult(plan, a, b);
  FERRULE_ACLNN(plan, Div, a, b, out);
  return out;
}

Tensor Where(Plan& plan, const Tensor& condition, const Tensor& a, const Tensor& b) {
  Tensor out = EmptyResult(plan, a, b);
  FERRULE_ACLNN(plan, SWhere, condition, a, b, out);
  return out;
}

Tensor Scale(Plan& plan, const Tensor& x, float factor) {
  Tensor out = plan.Empty(x.shape, x.dtype);
  FERRULE_ACLNN(plan, Muls, x, Scalar(factor), out);
  return out;
}

Tensor Quotient(Plan& plan, const Tensor& x, int64_t divisor) {
  Tensor out = plan.Empty(x.shape, x.dtype);
  FERRULE_ACLNN(plan, FloorDivides, x, Scalar(divisor), out);
  return out;
}

Tensor Clamp(Plan& plan, const Tensor& x, Scalar lowest, Scalar highest) {
  Tensor out = plan.Empty(x.shape, x.dtype);
  FERRULE_ACLNN(plan, Clamp, x, lowest, highest, out);
  return out;
}

Tensor Equals(Plan& plan, const Tensor& x, Scalar value) {
  Tensor out = plan.Empty(x.shape, ACL_BOOL);
  FERRULE_ACLNN(plan, EqScalar, x, value, out);
  return out;
}

Tensor AtLeast(Plan& plan, const Tensor& x, Scalar value) {
  Tensor out = plan.Empty(x.shape, ACL_BOOL);
  FERRULE_ACLNN(plan, GeScalar, x, value, out);
  return out;
}

Tensor Differs(Plan& plan, const Tensor& a, const Tensor& b) {
  Tensor out = plan.Empty(a.shape, ACL_BOOL);
  FERRULE_ACLNN(plan, NeTensor, a, b, out);
  return out;
}

Tensor Largest(Plan& plan, const Tensor& x, int64_t axis) {
  Tensor out = plan.Empty(Reduced(x.shape, {axis}), x.dtype);
  FERRULE_ACLNN(plan, Amax, x, Shape{axis}, /*keepDim=*/true, out);
  return out;
}

Tensor Sum(Plan& plan, const Tensor& x, const Shape& axes) {
  Tensor out = plan.Empty(Reduced(x.shape, axes), ACL_FLOAT);
  FERRULE_ACLNN(plan, ReduceSum, x, axes, /*keepDims=*/true, ACL_FLOAT, out);
  return out;
}

}  // namespace ferrule::ascend
