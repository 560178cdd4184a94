// The vendor's norms work in f32, where squares can overflow or vanish and a mean far from zero
// swallows the digits. So rows are first brought, exactly or nearly, to where neither happens.
#include <aclnnop/aclnn_layer_norm.h>
#include <aclnnop/aclnn_rms_norm.h>

#include <optional>

#include "backends/ascend/kernel.h"
#include "backends/ascend/operators.h"
#include "backends/ascend/row_sums.h"
#include "core/error.h"
#include "ops/norm/norm.h"

namespace ferrule::ascend {
namespace {

using enum NormParams::Role;
using OptionalTensor = std::optional<Tensor>;

Tensor RowsOf(const NormParams& params, NormParams::Role role, const char* name) {
  const Operand& operand = params.operands[role];
  return Argument(name, operand.data, operand.dtype, params.rows, role, {params.length},
                  {operand.stride});
}

OptionalTensor Columns(const NormParams& params, const Operand& operand, const char* name) {
  if (operand.data == nullptr) return std::nullopt;
  return Argument(name, operand.data, operand.dtype, {params.length}, {operand.stride});
}

Tensor RowSums(Plan& plan, const Tensor& x) { return Sum(plan, x, {x.rank() - 1}); }

// A power of two for each row of an f32 or bf16 tensor. With no eps any will do. Otherwise only a
// row past 2^40 is divided, and only down to there, where eps counts for nothing.
Tensor Divisors(Plan& plan, const Tensor& x, double eps) {
  const bool wide = x.dtype == ACL_FLOAT;
  const Tensor bits = x.Reinterpreted(wide ? ACL_INT32 : ACL_INT16);
  const Tensor exponents = KeepBits(plan, bits, wide ? 0x7F800000 : 0x7F80);
  const Tensor largest = Largest(plan, exponents.Reinterpreted(x.dtype), x.rank() - 1);
  if (eps == 0) return Clamp(plan, largest, 0x1p-126F, 0x1p126F);
  return Clamp(plan, Scale(plan, largest, 0x1p-40F), 1.0F, 0x1p87F);
}

struct Conditioned {
  Tensor x;
  OptionalTensor divisors;
};

Conditioned Condition(Plan& plan, const NormParams& params) {
  const double eps = params.eps;
  if (eps != 0 && (eps < 1e-30 || eps > 1e3)) {
    Refuse(FERRULE_UNSUPPORTED, "eps is ", eps, ", expected 0 or 1e-30 to 1000 on Ascend");
  }
  Conditioned rows = {RowsOf(params, kX, "x")};
  if (rows.x.dtype == ACL_FLOAT16) return rows;  // Too few digits and too small a range to matter.
  rows.divisors = Divisors(plan, rows.x, eps);
  rows.x = Divide(plan, rows.x, *rows.divisors);
  if (params.centres) rows.x = Add(plan, rows.x, RowSums(plan, rows.x), -params.share);
  return rows;
}

// Returns each row's 1 / deviation.
Tensor Normalise(Plan& plan, const NormParams& params, const Tensor& x, OptionalTensor weight,
                 OptionalTensor bias, const Tensor& out) {
  // The vendor wants both in x's type, or both in f32.
  if ((weight && weight->dtype != x.dtype) || (bias && bias->dtype != x.dtype)) {
    if (weight) weight = Dense(plan, *weight, ACL_FLOAT);
    if (bias) bias = Dense(plan, *bias, ACL_FLOAT);
  }
  Shape one_a_row = x.shape;
  one_a_row.back() = 1;
  Tensor gains = plan.Empty(one_a_row, params.centres ? x.dtype : ACL_FLOAT);
  if (params.centres) {
    FERRULE_ACLNN(plan, LayerNorm, x, Shape{params.length}, weight, bias, params.eps, out,
                  /*means=*/nullptr, gains);
  } else {
    if (!weight) weight = Full(plan, {params.length}, x.dtype, 1);
    FERRULE_ACLNN(plan, RmsNorm, x, weight, params.eps, out, gains);
  }
  return gains;
}

void Norm(Plan& plan, const NormParams& params) {
  // Not AddRmsNorm, which rounds each row to 16 bits before the weight multiplies it.
  if (params.adds) {
    const Tensor residual = RowsOf(params, kX, "residual");
    Copy(plan, residual, Add(plan, residual, RowsOf(params, kOut, "x")));
  }
  const Tensor x = Condition(plan, params).x;
  const Tensor out = RowsOf(params, kOut, "out");
  const Tensor result = Staging(plan, out, x.dtype, x);
  Normalise(plan, params, x, Columns(params, params.weight, "weight"),
            Columns(params, params.bias, "bias"), result);
  Deliver(plan, out, result);
}

// Composed, since the vendor's RmsNormGrad does not give the same bits on every run.
void NormBackward(Plan& plan, const NormBackwardParams& params) {
  const NormParams& norm = params.norm;
  const auto sum_rows = [&](const char* name, const auto& sums, const Tensor* terms) {
    if (sums.data != nullptr) SumRows(plan, name, sums, terms);
  };
  if (norm.rows.count == 0) {
    sum_rows("grad_weight", params.grad_weight, nullptr);
    sum_rows("grad_bias", params.grad_bias, nullptr);
    return;
  }

  auto [x, divisors] = Condition(plan, norm);
  const Tensor n = plan.Empty(x.shape, ACL_FLOAT);
  Tensor gains = Normalise(plan, norm, Dense(plan, x, ACL_FLOAT), {}, {}, n);
  if (divisors && norm.centres && norm.eps != 0) {
    // In a constant row only eps counts, and that was not divided.
    const Tensor varies =
        Clamp(plan, Scale(plan, Largest(plan, n, n.rank() - 1), 0x1p40F), 0.0F, 1.0F);
    divisors = Clamp(plan, Multiply(plan, *divisors, varies), 1.0F, 0x1p87F);
  }
  if (divisors) gains = Divide(plan, gains, *divisors);

  const Tensor g = Dense(plan, RowsOf(norm, kGradOut, "grad_out"), ACL_FLOAT);
  const Tensor gn = Multiply(plan, g, n);
  sum_rows("grad_weight", params.grad_weight, &gn);
  sum_rows("grad_bias", params.grad_bias, &g);

  // dx = (h - n * mean(h * n) - mean(h)) * gain, for h = g * weight.
  const OptionalTensor weight = Columns(norm, norm.weight, "weight");
  const Tensor h = weight ? Multiply(plan, g, *weight) : g;
  const Tensor along_n = RowSums(plan, weight ? Multiply(plan, h, n) : gn);
  Tensor dx = Add(plan, h, Multiply(plan, n, along_n), -norm.share);
  if (norm.centres) dx = Add(plan, dx, RowSums(plan, h), -norm.share);
  MultiplyInto(plan, RowsOf(norm, kOut, "out"), dx, gains);
}

const Offered<NormParams, Norm> kForward;
const Offered<NormBackwardParams, NormBackward> kBackward;

}  // namespace
}  // namespace ferrule::ascend
