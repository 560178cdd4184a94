#include "ops/norm/norm.h"

#include <algorithm>
#include <array>

#include "core/operands.h"
#include "core/overlap.h"
#include "core/view.h"
#include "ops/dispatch.h"

namespace ferrule {
namespace {

using enum NormParams::Role;
using Views = std::array<const View*, kRoles>;

View ReadX(const ferrule_tensor* tensor) {
  const View x = RequiredView("x", tensor);
  RequireType(x, kDataTypes);
  if (x.rank == 0) RefuseShape(x, "[..., width]");
  return x;
}

View ReadLikeX(const char* name, const ferrule_tensor* tensor, const View& x) {
  const View view = RequiredView(name, tensor);
  RequireSameType(view, x);
  RequireSameShape(view, x);
  return view;
}

View ReadPerColumn(const char* name, const ferrule_tensor* tensor, const View& x) {
  const View view = OptionalView(name, tensor);
  RequireType(view, kFloatingTypes);
  const int64_t width = x.shape[x.rank - 1];
  if (view.present && (view.rank != 1 || view.elements != width)) {
    RefuseShape(view, "[", width, "], x's last axis");
  }
  return view;
}

NormParams Describe(const Views& views, const View& weight, double eps, bool centres) {
  if (!std::isfinite(eps) || eps < 0) {
    Refuse(FERRULE_INVALID_ARGUMENT, "eps is ", eps, ", expected a finite number, 0 or more");
  }
  const View& x = *views[kX];
  NormParams params;
  params.weight = AlongRow(weight);
  params.length = x.shape[x.rank - 1];
  params.eps = eps;
  params.centres = centres;
  params.share = static_cast<float>(1 / static_cast<double>(std::max<int64_t>(params.length, 1)));
  for (int role = 0; role < kRoles; ++role) {
    if (views[role] != nullptr) params.operands[role] = AlongRow(*views[role]);
  }
  params.rows = OuterAxes(views, x.rank - 1);
  if (x.elements == 0) params.rows.count = 0;
  return params;
}

template <class Args>
void Forward(const Context& context, const Args& args, const ferrule_tensor* bias_tensor,
             bool centres) {
  const View x = ReadX(args.x);
  const View weight = ReadPerColumn("weight", args.weight, x);
  const View bias = ReadPerColumn("bias", bias_tensor, x);
  const View out = ReadLikeX("out", args.out, x);
  RequireOwnMemory(out, {&weight, &bias}, &x);
  NormParams params = Describe({&x, &out}, weight, args.eps, centres);
  params.bias = AlongRow(bias);
  if (x.elements > 0) RunOnBackend(context, params);
}

NormBackwardParams::Sums SumOfEveryRow(const NormParams& params, const View& target) {
  const Operand operand = AlongRow(target);
  NormBackwardParams::Sums sums = {.length = params.length,
                                   .data = operand.data,
                                   .dtype = operand.dtype,
                                   .stride = operand.stride};
  sums.summed = NormBackwardParams::Sums::Numbered(params.rows);
  return sums;
}

template <class Args>
void Backward(const Context& context, const Args& args, const ferrule_tensor* grad_bias_tensor,
              bool centres) {
  const View x = ReadX(args.x);
  const View grad_out = ReadLikeX("grad_out", args.grad_out, x);
  const View weight = ReadPerColumn("weight", args.weight, x);
  const View out = ReadLikeX("out", args.out, x);
  const View grad_weight = ReadPerColumn("grad_weight", args.grad_weight, x);
  const View grad_bias = ReadPerColumn("grad_bias", grad_bias_tensor, x);
  RequireOwnMemory(out, {&x, &grad_out, &weight, &grad_weight, &grad_bias});
  RequireOwnMemory(grad_weight, {&x, &grad_out, &weight, &grad_bias});
  RequireOwnMemory(grad_bias, {&x, &grad_out, &weight});
  const NormParams params = Describe({&x, &out, &grad_out}, weight, args.eps, centres);
  if (x.elements + grad_weight.elements + grad_bias.elements == 0) return;
  RunOnBackend(context, NormBackwardParams{params, SumOfEveryRow(params, grad_weight),
                                           SumOfEveryRow(params, grad_bias)});
}

void RmsNorm(const Context& context, const ferrule_rms_norm_args& args) {
  Forward(context, args, nullptr, /*centres=*/false);
}

void FusedAddRmsNorm(const Context& context, const ferrule_fused_add_rms_norm_args& args) {
  const View x = ReadX(args.x);
  const View residual = ReadLikeX("residual", args.residual, x);
  const View weight = ReadPerColumn("weight", args.weight, x);
  RequireOwnMemory(x, {&residual, &weight});
  RequireOwnMemory(residual, {&weight});
  NormParams params = Describe({&residual, &x}, weight, args.eps, /*centres=*/false);
  params.adds = true;
  if (x.elements > 0) RunOnBackend(context, params);
}

void LayerNorm(const Context& context, const ferrule_layer_norm_args& args) {
  Forward(context, args, args.bias, /*centres=*/true);
}

void RmsNormBackward(const Context& context, const ferrule_rms_norm_backward_args& args) {
  Backward(context, args, nullptr, /*centres=*/false);
}

void LayerNormBackward(const Context& context, const ferrule_layer_norm_backward_args& args) {
  Backward(context, args, args.grad_bias, /*centres=*/true);
}

}  // namespace
}  // namespace ferrule

ferrule_status ferrule_rms_norm(const ferrule_context* context, const ferrule_rms_norm_args* args) {
  return ferrule::Dispatch("rms_norm", context, args, ferrule::RmsNorm);
}

ferrule_status ferrule_fused_add_rms_norm(const ferrule_context* context,
                                          const ferrule_fused_add_rms_norm_args* args) {
  return ferrule::Dispatch("fused_add_rms_norm", context, args, ferrule::FusedAddRmsNorm);
}

ferrule_status ferrule_layer_norm(const ferrule_context* context,
                                  const ferrule_layer_norm_args* args) {
  return ferrule::Dispatch("layer_norm", context, args, ferrule::LayerNorm);
}

ferrule_status ferrule_rms_norm_backward(const ferrule_context* context,
                                         const ferrule_rms_norm_backward_args* args) {
  return ferrule::Dispatch("rms_norm_backward", context, args, ferrule::RmsNormBackward);
}

ferrule_status ferrule_layer_norm_backward(const ferrule_context* context,
                                           const ferrule_layer_norm_backward_args* args) {
  return ferrule::Dispatch("layer_norm_backward", context, args, ferrule::LayerNormBackward);
}
