#include "ops/softmax/softmax.h"

#include "core/overlap.h"
#include "core/system_seed.h"
#include "core/view.h"
#include "ops/dispatch.h"
#include "ops/softmax/arguments.h"

namespace ferrule {
namespace {

template <bool kLogarithm, class Args>
void Softmax(const Context& context, const Args& args) {
  const View x = RequiredView("x", args.x);
  const View out = RequiredView("out", args.out);
  RequireType(x, kFloatingTypes);
  RequireType(out, kFloatingTypes);
  RequireSameShape(out, x);
  const int dim = ReadDim(args.dim, x);
  RequireOwnMemory(out, {}, &x);
  if (x.elements == 0) return;
  SoftmaxParams params = DescribeRows({&x, nullptr, nullptr, &out}, x, dim, /*plain=*/true);
  params.logarithm = kLogarithm;
  RunOnBackend(context, params);
}

void CausalSoftmax(const Context& context, const ferrule_causal_softmax_args& args) {
  const View x = RequiredView("x", args.x);
  const View out = RequiredView("out", args.out);
  RequireType(x, kFloatingTypes);
  const int64_t queries = ReadQueries(x);
  RequireSameType(out, x);
  RequireSameShape(out, x);
  RequireOwnMemory(out, {}, &x);
  if (x.elements == 0) return;

  SoftmaxParams params =
      DescribeRows({&x, nullptr, nullptr, &out}, x, LastAxis(x), /*plain=*/false);
  params.queries = queries;
  RunOnBackend(context, params);
}

View ReadAddend(const char* name, const ferrule_tensor* tensor, const View& input) {
  const View addend = OptionalView(name, tensor);
  RequireType(addend, kFloatingTypes,
              addend.dtype != FERRULE_BOOL
                  ? ""
                  : ": True means keep in some libraries and drop in others, so pass values to "
                    "add, 0 to keep and -inf to drop");
  return BroadcastTo(addend, input);
}

void SoftmaxDropout(const Context& context, const ferrule_softmax_dropout_args& args) {
  const View input = RequiredView("input", args.input);
  RequireType(input, kFloatingTypes);
  const View mask = ReadAddend("mask", args.mask, input);
  const View bias = ReadAddend("bias", args.bias, input);
  const View seed = ReadScalarTensor("seed", args.seed_tensor);
  const View offset = ReadScalarTensor("offset", args.offset_tensor);
  Dropout dropout = DescribeDropout(args.dropout_prob, args.is_inference == 0,
                                    NumberOr(seed, args.seed), NumberOr(offset, args.offset));
  dropout.fresh = dropout.active && dropout.scale != 0 && args.fresh_seed != 0;
  if (dropout.fresh) dropout.seed = {SystemSeed(), nullptr};
  const View out = RequiredView("out", args.out);
  const View probabilities = OptionalView("probabilities", args.probabilities);
  for (const View* output : {&out, &probabilities}) {
    RequireSameType(*output, input);
    RequireSameShape(*output, input);
  }
  RequireOwnMemory(out, {&mask, &bias, &seed, &offset, &probabilities}, &input);
  RequireOwnMemory(probabilities, {&mask, &bias, &seed, &offset}, &input);
  if (input.elements == 0) return;

  SoftmaxParams params = DescribeRows({&input, &mask, &bias, &out, &probabilities}, input,
                                      LastAxis(input), /*plain=*/false);
  params.zero_masked_rows = true;
  params.dropout = dropout;
  RunOnBackend(context, params);
}

}  // namespace
}  // namespace ferrule

ferrule_status ferrule_softmax(const ferrule_context* context, const ferrule_softmax_args* args) {
  return ferrule::Dispatch("softmax", context, args, ferrule::Softmax<false>);
}

ferrule_status ferrule_log_softmax(const ferrule_context* context,
                                   const ferrule_log_softmax_args* args) {
  return ferrule::Dispatch("log_softmax", context, args, ferrule::Softmax<true>);
}

ferrule_status ferrule_causal_softmax(const ferrule_context* context,
                                      const ferrule_causal_softmax_args* args) {
  return ferrule::Dispatch("causal_softmax", context, args, ferrule::CausalSoftmax);
}

ferrule_status ferrule_softmax_dropout(const ferrule_context* context,
                                       const ferrule_softmax_dropout_args* args) {
  return ferrule::Dispatch("softmax_dropout", context, args, ferrule::SoftmaxDropout);
}
