// f(x) is x times a weight from 0 to 1. Far below zero that weight is too small for f32, though the
// result may not be, so it is kept as two factors. The vendor's fused operators give 0 there.
#include <aclnnop/aclnn_erfc.h>
#include <aclnnop/aclnn_sigmoid.h>
#include <aclnnop/aclnn_swi_glu.h>

#include <numbers>
#include <optional>

#include "backends/ascend/kernel.h"
#include "backends/ascend/operators.h"
#include "ops/activation/activation.h"
#include "ops/activation/gelu.h"

namespace ferrule::ascend {
namespace {

using enum ActivationParams::Role;
using Function = ActivationParams::Function;

struct Weight {
  Tensor body;
  std::optional<Tensor> tail;  // 1, except far below zero.
};

Weight Logistic(Plan& plan, const Tensor& z, bool has_tail) {
  constexpr float kEdge = -87;
  Weight weight = {plan.Empty(z.shape, ACL_FLOAT)};
  FERRULE_ACLNN(plan, Sigmoid, has_tail ? Clamp(plan, z, kEdge, kInfinity) : z, weight.body);
  if (has_tail) weight.tail = Exp(plan, Shift(plan, Clamp(plan, z, -kInfinity, kEdge), -kEdge));
  return weight;
}

// Past the edge, the normal distribution falls as exp(-x^2 / 2) / sqrt(x^2 + 1.98), within 1e-5.
Weight Normal(Plan& plan, const Tensor& x, bool has_tail) {
  constexpr float kEdge = -12;
  const Tensor near = has_tail ? Clamp(plan, x, kEdge, kInfinity) : x;
  const Tensor twice = plan.Empty(x.shape, ACL_FLOAT);
  FERRULE_ACLNN(plan, Erfc, Scale(plan, near, -std::numbers::sqrt2_v<float> / 2), twice);
  Weight weight = {Scale(plan, twice, 0.5F)};
  if (!has_tail) return weight;
  const Tensor far = Clamp(plan, x, -kInfinity, kEdge);
  const Tensor excess = Shift(plan, Multiply(plan, far, far), -kEdge * kEdge);
  const Tensor ratio = Shift(plan, Scale(plan, excess, 1 / (kEdge * kEdge + 1.98F)), 1);
  weight.tail = Exp(plan, Scale(plan, Add(plan, excess, Log(plan, ratio)), -0.5F));
  return weight;
}

Weight Weigh(Plan& plan, Function function, const Tensor& x, bool has_tail) {
  if (function == Function::kSilu) return Logistic(plan, x, has_tail);
  if (function == Function::kGelu) return Normal(plan, x, has_tail);
  // (1 + tanh(t)) / 2 is the logistic function of 2t, which does not cancel.
  const Tensor quadratic = Scale(plan, Multiply(plan, x, x), 2 * kGeluCubic);
  return Logistic(plan, Multiply(plan, x, Shift(plan, quadratic, 2 * kGeluLinear)), has_tail);
}

void Activation(Plan& plan, const ActivationParams& params) {
  const auto rows_of = [&](ActivationParams::Role role) {
    const Operand& operand = params.operands[role];
    return Argument(role == kOut ? "out" : "x", operand.data, operand.dtype, params.rows, role,
                    {params.length}, {operand.stride});
  };
  const Tensor gate = rows_of(kGate);
  const Tensor out = rows_of(kOut);
  const bool has_tail = gate.dtype != ACL_FLOAT16;  // No f16 can bring it back into range.

  Tensor both = gate;  // x, if it is dense.
  both.shape.back() *= 2;
  if (params.function == Function::kSilu && !has_tail && both.IsDense() &&
      rows_of(kUp).data == both.Sliced(both.rank() - 1, params.length, 1).data) {
    const Tensor result = Staging(plan, out, out.dtype, gate);
    FERRULE_ACLNN(plan, SwiGlu, both, /*dim=*/-1, result);
    return Deliver(plan, out, result);
  }

  const Tensor x = Dense(plan, gate, ACL_FLOAT);
  auto [body, last] = Weigh(plan, params.function, x, has_tail);
  if (params.operands[kUp].data != nullptr) {
    const Tensor up = rows_of(kUp);
    last = last ? Multiply(plan, *last, up) : up;
  }
  last ? MultiplyInto(plan, out, Multiply(plan, x, body), *last) : MultiplyInto(plan, out, x, body);
}

const Offered<ActivationParams, Activation> kOffered;

}  // namespace
}  // namespace ferrule::ascend
