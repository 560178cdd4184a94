// The norms, the activations and linear.
#include "operators.h"

namespace ferrule::python {
namespace {

nb::object RmsNorm(handle x, handle weight, handle eps, handle out) {
  Call call("rms_norm");
  const Tensor& input = call.Input("x", x);
  ferrule_rms_norm_args args = {.x = &input.view,
                                .weight = call.OptionalInput("weight", weight),
                                .eps = call.Real("eps", eps)};
  if (out.is_none() && call.NeedsGradient()) return Recorded("rms_norm")(x, weight, args.eps);
  args.out = &call.Result(input, out).view;
  return call.Run(ferrule_rms_norm, args, input.Elements());
}

nb::object LayerNorm(handle x, handle weight, handle bias, handle eps, handle out) {
  Call call("layer_norm");
  const Tensor& input = call.Input("x", x);
  ferrule_layer_norm_args args = {.x = &input.view,
                                  .weight = call.OptionalInput("weight", weight),
                                  .bias = call.OptionalInput("bias", bias),
                                  .eps = call.Real("eps", eps)};
  if (out.is_none() && call.NeedsGradient())
    return Recorded("layer_norm")(x, weight, bias, args.eps);
  args.out = &call.Result(input, out).view;
  return call.Run(ferrule_layer_norm, args, input.Elements());
}

nb::object RmsNormBackward(handle grad_out, handle x, handle weight, handle eps, handle out,
                           handle grad_weight) {
  Call call("rms_norm_backward");
  const Tensor& input = call.Input("x", x);
  return call.Run(ferrule_rms_norm_backward,
                  {.grad_out = &call.Input("grad_out", grad_out).view,
                   .x = &input.view,
                   .weight = call.OptionalInput("weight", weight),
                   .out = &call.Result(input, out).view,
                   .grad_weight = call.OptionalOutput("grad_weight", grad_weight),
                   .eps = call.Real("eps", eps)},
                  input.Elements());
}

nb::object LayerNormBackward(handle grad_out, handle x, handle weight, handle eps, handle out,
                             handle grad_weight, handle grad_bias) {
  Call call("layer_norm_backward");
  const Tensor& input = call.Input("x", x);
  return call.Run(ferrule_layer_norm_backward,
                  {.grad_out = &call.Input("grad_out", grad_out).view,
                   .x = &input.view,
                   .weight = call.OptionalInput("weight", weight),
                   .out = &call.Result(input, out).view,
                   .grad_weight = call.OptionalOutput("grad_weight", grad_weight),
                   .grad_bias = call.OptionalOutput("grad_bias", grad_bias),
                   .eps = call.Real("eps", eps)},
                  input.Elements());
}

nb::object FusedAddRmsNorm(handle x, handle residual, handle weight, handle eps) {
  Call call("fused_add_rms_norm");
  const Tensor& input = call.Output("x", x);
  return call.Run(ferrule_fused_add_rms_norm,
                  {.x = &input.view,
                   .residual = &call.Output("residual", residual).view,
                   .weight = call.OptionalInput("weight", weight),
                   .eps = call.Real("eps", eps)},
                  input.Elements());
}

Form Halved(const Tensor& x) { return Form(x).WithLastAxis(x.Length(-1) / 2); }

nb::object SiluAndMul(handle x, handle out) {
  Call call("silu_and_mul");
  const Tensor& input = call.Input("x", x);
  return call.Run(ferrule_silu_and_mul,
                  {.x = &input.view, .out = &call.Result(input, out, Halved(input)).view},
                  input.Elements());
}

nb::object GeluAndMul(handle x, handle approximate, handle out) {
  Call call("gelu_and_mul");
  const Tensor& input = call.Input("x", x);
  return call.Run(ferrule_gelu_and_mul,
                  {.x = &input.view,
                   .out = &call.Result(input, out, Halved(input)).view,
                   .approximate = call.String("approximate", approximate)},
                  input.Elements());
}

nb::object Gelu(handle x, handle approximate, handle out) {
  Call call("gelu");
  const Tensor& input = call.Input("x", x);
  return call.Run(ferrule_gelu,
                  {.x = &input.view,
                   .out = &call.Result(input, out).view,
                   .approximate = call.String("approximate", approximate)},
                  input.Elements());
}

nb::object Linear(handle x, handle weight, handle bias, handle out) {
  Call call("linear");
  const Tensor& input = call.Input("x", x);
  const Tensor& weights = call.Input("weight", weight);
  const ferrule_tensor* biases = call.OptionalInput("bias", bias);
  // For a weight that will be refused, a result could be of any size.
  const bool fits = weights.view.rank == 2 && weights.Length(1) == input.Length(-1);
  const Tensor& result =
      call.Result(input, out, Form(input).WithLastAxis(fits ? weights.Length(0) : 0));
  return call.Run(ferrule_linear,
                  {.x = &input.view, .weight = &weights.view, .bias = biases, .out = &result.view},
                  input.Elements() + weights.Elements() + result.Elements());
}

}  // namespace

void DefineLayerOperators(nb::module_& module) {
  DefineOperator(module, "rms_norm", RmsNorm);
  DefineOperator(module, "layer_norm", LayerNorm);
  DefineOperator(module, "rms_norm_backward", RmsNormBackward);
  DefineOperator(module, "layer_norm_backward", LayerNormBackward);
  DefineOperator(module, "fused_add_rms_norm", FusedAddRmsNorm);
  DefineOperator(module, "silu_and_mul", SiluAndMul);
  DefineOperator(module, "gelu_and_mul", GeluAndMul);
  DefineOperator(module, "gelu", Gelu);
  DefineOperator(module, "linear", Linear);
}

}  // namespace ferrule::python
