// The vendor's general operators, one launch each, as functions that add to a plan. A result is new
// scratch, since the vendor does not promise that an output may be an input.
#pragma once

#include <limits>

#include "backends/ascend/plan.h"

namespace ferrule::ascend {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
// The cubeMathType with which a matrix product keeps all the digits of f32.
inline constexpr int8_t kKeepType = 0;

// Broadcasts and converts.
void Copy(Plan& plan, const Tensor& to, const Tensor& from);
// A dense copy.
Tensor Clone(Plan& plan, const Tensor& x, aclDataType dtype);
// Likewise, or `x` itself if it will do.
Tensor Dense(Plan& plan, const Tensor& x, aclDataType dtype);

// Where to make a result of this type from `source`: in its target if possible. Then Deliver it.
Tensor Staging(Plan& plan, const Tensor& target, aclDataType dtype, const Tensor& source);
// Copies a dense result, of any shape, unless it is there already.
void Deliver(Plan& plan, const Tensor& target, const Tensor& result);

void Fill(Plan& plan, const Tensor& x, Scalar value);
void FillWhere(Plan& plan, const Tensor& x, const Tensor& condition, Scalar value);
Tensor Full(Plan& plan, const Shape& shape, aclDataType dtype, Scalar value);
// 0, step, 2 * step...
Tensor Multiples(Plan& plan, int64_t count, int64_t step);
// Booleans that are true where column - row >= diagonal. Two launches.
Tensor UpperTriangle(Plan& plan, int64_t rows, int64_t columns, int64_t diagonal);
// Along the first axis. The vendor does not check the indices.
Tensor SelectRows(Plan& plan, const Tensor& x, const Tensor& indices);

// These broadcast. Mixed floating types give f32.
Tensor Add(Plan& plan, const Tensor& a, const Tensor& b, Scalar b_factor = 1);
Tensor Multiply(Plan& plan, const Tensor& a, const Tensor& b);
void MultiplyInto(Plan& plan, const Tensor& out, const Tensor& a, const Tensor& b);
Tensor Divide(Plan& plan, const Tensor& a, const Tensor& b);
Tensor Where(Plan& plan, const Tensor& condition, const Tensor& a, const Tensor& b);

Tensor Scale(Plan& plan, const Tensor& x, float factor);
Tensor Shift(Plan& plan, const Tensor& x, float addend);
Tensor Clamp(Plan& plan, const Tensor& x, Scalar lowest, Scalar highest);
Tensor Exp(Plan& plan, const Tensor& x);
Tensor Log(Plan& plan, const Tensor& x);  // Of a dense tensor.
// These two are for integers.
Tensor KeepBits(Plan& plan, const Tensor& x, int64_t mask);
Tensor Quotient(Plan& plan, const Tensor& x, int64_t divisor);

Tensor Equals(Plan& plan, const Tensor& x, Scalar value);
Tensor AtLeast(Plan& plan, const Tensor& x, Scalar value);
Tensor AtLeast(Plan& plan, const Tensor& a, const Tensor& b);
Tensor Below(Plan& plan, const Tensor& a, const Tensor& b);
Tensor Differs(Plan& plan, const Tensor& a, const Tensor& b);
Tensor Either(Plan& plan, const Tensor& a, const Tensor& b);
// Two launches.
Tensor NotFinite(Plan& plan, const Tensor& x);

// These leave a length of 1 on the axes that they reduce. A sum is in f32, or int64 for booleans.
Tensor Largest(Plan& plan, const Tensor& x, int64_t axis);
Tensor Smallest(Plan& plan, const Tensor& x, int64_t axis);
Tensor Sum(Plan& plan, const Tensor& x, const Shape& axes);

// Each includes its own element.
Tensor RunningSums(Plan& plan, const Tensor& x, int64_t axis);

}  // namespace ferrule::ascend
