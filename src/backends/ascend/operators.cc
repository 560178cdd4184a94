#include "backends/ascend/operators.h"

#include <aclnnop/aclnn_add.h>
#include <aclnnop/aclnn_amax.h>
#include <aclnnop/aclnn_amin.h>
#include <aclnnop/aclnn_arange.h>
#include <aclnnop/aclnn_bitwise_and_scalar.h>
#include <aclnnop/aclnn_clamp.h>
#include <aclnnop/aclnn_copy.h>
#include <aclnnop/aclnn_cumsum.h>
#include <aclnnop/aclnn_div.h>
#include <aclnnop/aclnn_eq_scalar.h>
#include <aclnnop/aclnn_exp.h>
#include <aclnnop/aclnn_fill_scalar.h>
#include <aclnnop/aclnn_floor_divide.h>
#include <aclnnop/aclnn_ge_scalar.h>
#include <aclnnop/aclnn_ge_tensor.h>
#include <aclnnop/aclnn_index_select.h>
#include <aclnnop/aclnn_log.h>
#include <aclnnop/aclnn_logical_or.h>
#include <aclnnop/aclnn_lt_tensor.h>
#include <aclnnop/aclnn_masked_fill_scalar.h>
#include <aclnnop/aclnn_mul.h>
#include <aclnnop/aclnn_ne_tensor.h>
#include <aclnnop/aclnn_reduce_sum.h>
#include <aclnnop/aclnn_s_where.h>
#include <aclnnop/aclnn_triu.h>

#include <algorithm>
#include <span>

namespace ferrule::ascend {
namespace {

Shape Broadcast(const Shape& a, const Shape& b) {
  auto [shorter, shape] = a.size() < b.size() ? std::pair(a, b) : std::pair(b, a);
  const auto shared = shape.end() - std::ssize(shorter);
  std::ranges::transform(shorter, std::span(shared, shape.end()), shared, std::ranges::max);
  return shape;
}

Tensor EmptyResult(Plan& plan, const Tensor& a, const Tensor& b) {
  return plan.Empty(Broadcast(a.shape, b.shape), a.dtype == b.dtype ? a.dtype : ACL_FLOAT);
}

Tensor EmptyVerdicts(Plan& plan, const Tensor& a, const Tensor& b) {
  return plan.Empty(Broadcast(a.shape, b.shape), ACL_BOOL);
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
  if (step == 0) return Full(plan, {count}, ACL_INT64, 0);
  Tensor out = plan.Empty({count}, ACL_INT64);
  FERRULE_ACLNN(plan, Arange, Scalar(0), Scalar(count * step), Scalar(step), out);
  return out;
}

Tensor UpperTriangle(Plan& plan, int64_t rows, int64_t columns, int64_t diagonal) {
  const Tensor all = Full(plan, {rows, columns}, ACL_BOOL, 1);
  Tensor out = plan.Empty(all.shape, ACL_BOOL);
  FERRULE_ACLNN(plan, Triu, all, diagonal, out);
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
  Tensor out = plan.Empty(Broadcast(condition.shape, Broadcast(a.shape, b.shape)), a.dtype);
  FERRULE_ACLNN(plan, SWhere, condition, a, b, out);
  return out;
}

Tensor Scale(Plan& plan, const Tensor& x, float factor) {
  Tensor out = plan.Empty(x.shape, x.dtype);
  FERRULE_ACLNN(plan, Muls, x, Scalar(factor), out);
  return out;
}

Tensor Shift(Plan& plan, const Tensor& x, float addend) {
  Tensor out = plan.Empty(x.shape, x.dtype);
  FERRULE_ACLNN(plan, Adds, x, Scalar(addend), Scalar(1.0F), out);
  return out;
}

Tensor Exp(Plan& plan, const Tensor& x) {
  Tensor out = plan.Empty(x.shape, x.dtype);
  FERRULE_ACLNN(plan, Exp, x, out);
  return out;
}

Tensor Log(Plan& plan, const Tensor& x) {
  Tensor out = plan.Empty(x.shape, x.dtype);
  FERRULE_ACLNN(plan, Log, x.Flat(), out.Flat());  // It can time out on many short rows.
  return out;
}

Tensor KeepBits(Plan& plan, const Tensor& x, int64_t mask) {
  Tensor out = plan.Empty(x.shape, x.dtype);
  FERRULE_ACLNN(plan, BitwiseAndScalar, x, Scalar(mask), out);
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

Tensor AtLeast(Plan& plan, const Tensor& a, const Tensor& b) {
  Tensor out = EmptyVerdicts(plan, a, b);
  FERRULE_ACLNN(plan, GeTensor, a, b, out);
  return out;
}

Tensor Below(Plan& plan, const Tensor& a, const Tensor& b) {
  Tensor out = EmptyVerdicts(plan, a, b);
  FERRULE_ACLNN(plan, LtTensor, a, b, out);
  return out;
}

Tensor Differs(Plan& plan, const Tensor& a, const Tensor& b) {
  Tensor out = EmptyVerdicts(plan, a, b);
  FERRULE_ACLNN(plan, NeTensor, a, b, out);
  return out;
}

Tensor Either(Plan& plan, const Tensor& a, const Tensor& b) {
  Tensor out = EmptyVerdicts(plan, a, b);
  FERRULE_ACLNN(plan, LogicalOr, a, b, out);
  return out;
}

Tensor NotFinite(Plan& plan, const Tensor& x) {
  const Tensor zero_or_nan = Add(plan, x, x, -1);
  return Differs(plan, zero_or_nan, zero_or_nan);
}

Tensor Largest(Plan& plan, const Tensor& x, int64_t axis) {
  Tensor out = plan.Empty(Reduced(x.shape, {axis}), x.dtype);
  FERRULE_ACLNN(plan, Amax, x, Shape{axis}, /*keepDim=*/true, out);
  return out;
}

Tensor Smallest(Plan& plan, const Tensor& x, int64_t axis) {
  Tensor out = plan.Empty(Reduced(x.shape, {axis}), x.dtype);
  FERRULE_ACLNN(plan, Amin, x, Shape{axis}, /*keepDim=*/true, out);
  return out;
}

Tensor Sum(Plan& plan, const Tensor& x, const Shape& axes) {
  Tensor out = plan.Empty(Reduced(x.shape, axes), x.dtype == ACL_BOOL ? ACL_INT64 : ACL_FLOAT);
  FERRULE_ACLNN(plan, ReduceSum, x, axes, /*keepDims=*/true, out.dtype, out);
  return out;
}

Tensor RunningSums(Plan& plan, const Tensor& x, int64_t axis) {
  Tensor out = plan.Empty(x.shape, x.dtype);
  FERRULE_ACLNN(plan, Cumsum, x, axis, x.dtype, out);
  return out;
}

}  // namespace ferrule::ascend
