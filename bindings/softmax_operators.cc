// The softmax family, and sample.
#include "operators.h"

namespace ferrule::python {
namespace {

template <class Args>
nb::object AlongAnAxis(const char* name, Entry<Args> op, handle x, handle dim, handle dtype,
                       handle out) {
  Call call(name);
  const Tensor& input = call.Input("x", x);
  if (out.is_none() && call.NeedsGradient()) return Recorded(name)(x, dim, dtype);
  return call.Run(op,
                  {.x = &input.view,
                   .out = &call.Result(input, out, dtype).view,
                   .dim = call.Integer("dim", dim)},
                  input.Elements());
}

nb::object Softmax(handle x, handle dim, handle dtype, handle out) {
  return AlongAnAxis("softmax", ferrule_softmax, x, dim, dtype, out);
}

nb::object LogSoftmax(handle x, handle dim, handle dtype, handle out) {
  return AlongAnAxis("log_softmax", ferrule_log_softmax, x, dim, dtype, out);
}

nb::object CausalSoftmax(handle x, handle out) {
  Call call("causal_softmax");
  const Tensor& input = call.Input("x", x);
  if (out.is_none() && call.NeedsGradient()) return Recorded("causal_softmax")(x);
  return call.Run(ferrule_causal_softmax, {.x = &input.view, .out = &call.Result(input, out).view},
                  input.Elements());
}

// The last two are for ferrule._torch alone.
nb::object SoftmaxDropout(handle x, handle dropout_prob, handle is_training, handle mask,
                          handle bias, handle inplace, handle seed, handle offset,
                          handle probabilities, handle out) {
  Call call("softmax_dropout");
  const Tensor& input = call.Input("input", x);
  ferrule_softmax_dropout_args args = {.input = &input.view,
                                       .mask = call.OptionalInput("mask", mask),
                                       .bias = call.OptionalInput("bias", bias),
                                       .dropout_prob = call.Real("dropout_prob", dropout_prob),
                                       .is_inference = !call.Flag("is_training", is_training)};
  const bool drops = args.is_inference == 0 && args.dropout_prob > 0;
  const bool overwrites = call.Flag("inplace", inplace) && CanOverwrite(input);
  args.offset_tensor = call.BitsOrTensor("offset", offset, args.offset);
  if (!seed.is_none()) args.seed_tensor = call.BitsOrTensor("seed", seed, args.seed);
  if (call.NeedsGradient()) {
    return Recorded("softmax_dropout")(x, args.dropout_prob, args.is_inference == 0, mask, bias,
                                       overwrites, seed, offset);
  }
  args.out = &call.Result(input, overwrites && !drops ? x : out).view;
  if (overwrites && drops) {
    call.Overwrite("input", input);
    args.probabilities = &input.view;
  } else {
    args.probabilities = call.OptionalOutput("probabilities", probabilities);
  }
  if (seed.is_none() && drops && args.dropout_prob < 1 && input.Elements() > 0)
    call.DrawSeed(input, args);
  return call.Run(ferrule_softmax_dropout, args, input.Elements());
}

nb::object SoftmaxBackward(handle grad_out, handle probabilities, handle dim, handle out) {
  Call call("softmax_backward");
  const Tensor& saved = call.Input("probabilities", probabilities);
  return call.Run(ferrule_softmax_backward,
                  {.grad_out = &call.Input("grad_out", grad_out).view,
                   .probabilities = &saved.view,
                   .out = &call.Result(saved, out).view,
                   .dim = call.Integer("dim", dim)},
                  saved.Elements());
}

nb::object LogSoftmaxBackward(handle grad_out, handle log_probabilities, handle dim, handle out) {
  Call call("log_softmax_backward");
  const Tensor& saved = call.Input("log_probabilities", log_probabilities);
  return call.Run(ferrule_log_softmax_backward,
                  {.grad_out = &call.Input("grad_out", grad_out).view,
                   .log_probabilities = &saved.view,
                   .out = &call.Result(saved, out).view,
                   .dim = call.Integer("dim", dim)},
                  saved.Elements());
}

nb::object CausalSoftmaxBackward(handle grad_out, handle probabilities, handle out) {
  Call call("causal_softmax_backward");
  const Tensor& saved = call.Input("probabilities", probabilities);
  return call.Run(ferrule_causal_softmax_backward,
                  {.grad_out = &call.Input("grad_out", grad_out).view,
                   .probabilities = &saved.view,
                   .out = &call.Result(saved, out).view},
                  saved.Elements());
}

// With `out` False, only the addends' gradients are made.
nb::object SoftmaxDropoutBackward(handle grad_out, handle probabilities, handle dropout_prob,
                                  handle is_training, handle seed, handle offset, handle out,
                                  handle grad_mask, handle grad_bias) {
  Call call("softmax_dropout_backward");
  const Tensor& saved = call.Input("probabilities", probabilities);
  ferrule_softmax_dropout_backward_args args = {
      .grad_out = &call.Input("grad_out", grad_out).view,
      .probabilities = &saved.view,
      .out = out.is(Py_False) ? nullptr : &call.Result(saved, out).view,
      .grad_mask = call.OptionalOutput("grad_mask", grad_mask),
      .grad_bias = call.OptionalOutput("grad_bias", grad_bias),
      .dropout_prob = call.Real("dropout_prob", dropout_prob),
      .is_inference = !call.Flag("is_training", is_training)};
  args.offset_tensor = call.BitsOrTensor("offset", offset, args.offset);
  if (!seed.is_none() ||
      (args.is_inference == 0 && args.dropout_prob > 0 && args.dropout_prob < 1)) {
    args.seed_tensor = call.BitsOrTensor("seed", seed, args.seed);
  }
  return call.Run(ferrule_softmax_dropout_backward, args, saved.Elements());
}

nb::object Sample(handle logits, handle temperature, handle top_k, handle top_p, handle seed,
                  handle offset, handle out) {
  Call call("sample");
  const Tensor& input = call.Input("logits", logits);
  ferrule_sample_args args = {.logits = &input.view, .temperature = 1, .top_p = 1};
  args.temperature_tensor = call.RealOrTensor("temperature", temperature, args.temperature);
  args.top_k_tensor = call.IntegerOrTensor("top_k", top_k, args.top_k);
  args.top_p_tensor = call.RealOrTensor("top_p", top_p, args.top_p);
  call.RefuseZero("top_p", top_p, args.top_p == 0, "more than 0 and at most 1");
  args.offset_tensor = call.BitsOrTensor("offset", offset, args.offset);
  const Tensor& tokens = call.Result(input, out, Form(input).WithoutLastAxis(FERRULE_I64));
  args.out = &tokens.view;
  if (!seed.is_none()) {
    args.seed_tensor = call.BitsOrTensor("seed", seed, args.seed);
  } else if (args.temperature != 0 && args.top_k != 1 && tokens.Elements() > 0) {
    call.DrawSeed(input, args);
  }
  return call.Run(ferrule_sample, args, input.Elements());
}

}  // namespace

void DefineSoftmaxOperators(nb::module_& module) {
  DefineOperator(module, "softmax", Softmax);
  DefineOperator(module, "log_softmax", LogSoftmax);
  DefineOperator(module, "log_softmax_backward", LogSoftmaxBackward);
  DefineOperator(module, "causal_softmax", CausalSoftmax);
  DefineOperator(module, "softmax_dropout", SoftmaxDropout);
  DefineOperator(module, "softmax_backward", SoftmaxBackward);
  DefineOperator(module, "causal_softmax_backward", CausalSoftmaxBackward);
  DefineOperator(module, "softmax_dropout_backward", SoftmaxDropoutBackward);
  DefineOperator(module, "sample", Sample);
}

}  // namespace ferrule::python
