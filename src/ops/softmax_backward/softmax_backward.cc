#include "ops/softmax_backward/softmax_backward.h"

#include "core/overlap.h"
#include "core/view.h"
#include "ops/dispatch.h"
#include "ops/softmax/arguments.h"

namespace ferrule {
namespace {

using Addend = SoftmaxBackwardParams::Addend;

// The three tensors of the lines' shape. `grad` is absent if only an addend's gradient is wanted.
struct Gradients {
  Gradients(const View& incoming, const View& saved, const View& outgoing)
      : grad_out(incoming), probabilities(saved), grad(outgoing) {
    RequireType(probabilities, kFloatingTypes);
    for (const View* view : {&grad_out, &grad}) {
      RequireSameType(*view, probabilities);
      RequireSameShape(*view, probabilities);
    }
    RequireOwnMemory(grad, {&grad_out, &probabilities});
  }

  SoftmaxViews views() const { return {&grad, nullptr, nullptr, &grad_out, &probabilities}; }

  SoftmaxBackwardParams Describe(int dim, bool plain) const {
    SoftmaxBackwardParams params;
    params.lines = DescribeRows(views(), probabilities, dim, plain);
    if (probabilities.elements == 0) {
      params.lines.rows.count = 0;
      params.lines.length = 1;  // Scratch is sized by it, and an empty tensor's may be vast.
    }
    params.addend_count = 0;
    return params;
  }

  const View& grad_out;
  const View& probabilities;
  const View& grad;
};

// A constant added to a whole row changes nothing, so an addend that is broadcast along the row has
// no gradient. Nor has one whose rows are all absent.
Addend DescribeZeros(const View& target) {
  Addend zeros = {.length = 1, .data = target.data, .dtype = target.dtype, .stride = 1};
  for (int axis = target.rank - 1; axis >= 0; --axis) {
    Rows<Addend::kOffsets>::Axis own = {target.shape[axis], {}};
    own.strides[Addend::kTarget] = target.strides[axis];
    zeros.kept.AddOuter(own);
  }
  zeros.summed.count = 0;
  return zeros;
}

Addend DescribeAddend(const View& target, const Gradients& gradients) {
  const View& model = gradients.probabilities;
  const View wide = BroadcastTo(target, model);
  const int last = model.rank - 1;
  if (model.elements == 0 || last < 0 || wide.strides[last] == 0) return DescribeZeros(target);

  Addend addend = {.length = model.shape[last],
                   .data = target.data,
                   .dtype = target.dtype,
                   .stride = wide.strides[last]};
  const SoftmaxViews views = gradients.views();
  int64_t rows_inside = 1;
  for (int axis = last - 1; axis >= 0; rows_inside *= model.shape[axis--]) {
    Rows<Addend::kOffsets>::Axis own = {model.shape[axis], {}};
    for (int role = 0; role < SoftmaxParams::kRoles; ++role) {
      own.strides[role] =
          views[role] != nullptr && views[role]->present ? views[role]->strides[axis] : 0;
    }
    own.strides[Addend::kTarget] = wide.strides[axis];
    own.strides[Addend::kNumber] = rows_inside;
    (wide.strides[axis] == 0 ? addend.summed : addend.kept).AddOuter(own);
  }
  return addend;
}

template <class Args>
void AlongAnAxis(const Context& context, const Args& args, const View& saved, bool logarithm) {
  const View grad_out = RequiredView("grad_out", args.grad_out);
  const View out = RequiredView("out", args.out);
  const Gradients gradients(grad_out, saved, out);
  const int dim = ReadDim(args.dim, saved);
  if (saved.elements == 0) return;
  SoftmaxBackwardParams params = gradients.Describe(dim, /*plain=*/true);
  params.lines.logarithm = logarithm;
  RunOnBackend(context, params);
}

void SoftmaxBackward(const Context& context, const ferrule_softmax_backward_args& args) {
  AlongAnAxis(context, args, RequiredView("probabilities", args.probabilities), false);
}

void LogSoftmaxBackward(const Context& context, const ferrule_log_softmax_backward_args& args) {
  AlongAnAxis(context, args, RequiredView("log_probabilities", args.log_probabilities), true);
}

void CausalSoftmaxBackward(const Context& context,
                           const ferrule_causal_softmax_backward_args& args) {
  const View grad_out = RequiredView("grad_out", args.grad_out);
  const View probabilities = RequiredView("probabilities", args.probabilities);
  const View out = RequiredView("out", args.out);
  const Gradients gradients(grad_out, probabilities, out);
  const int64_t queries = ReadQueries(probabilities);
  if (probabilities.elements == 0) return;
  SoftmaxBackwardParams params = gradients.Describe(LastAxis(probabilities), /*plain=*/false);
  params.lines.queries = queries;
  RunOnBackend(context, params);
}

void SoftmaxDropoutBackward(const Context& context,
                            const ferrule_softmax_dropout_backward_args& args) {
  const View grad_out = RequiredView("grad_out", args.grad_out);
  const View probabilities = RequiredView("probabilities", args.probabilities);
  const View out = OptionalView("out", args.out);
  const Gradients gradients(grad_out, probabilities, out);
  const View grad_mask = OptionalView("grad_mask", args.grad_mask);
  const View grad_bias = OptionalView("grad_bias", args.grad_bias);
  const View seed = ReadScalarTensor("seed", args.seed_tensor);
  const View offset = ReadScalarTensor("offset", args.offset_tensor);
  RequireOwnMemory(out, {&seed, &offset, &grad_mask, &grad_bias});
  RequireOwnMemory(grad_mask, {&grad_out, &probabilities, &seed, &offset, &grad_bias});
  RequireOwnMemory(grad_bias, {&grad_out, &probabilities, &seed, &offset});

  SoftmaxBackwardParams params = gradients.Describe(LastAxis(probabilities), /*plain=*/false);
  params.lines.dropout = DescribeDropout(args.dropout_prob, args.is_inference == 0,
                                         NumberOr(seed, args.seed), NumberOr(offset, args.offset));
  for (const View* target : {&grad_mask, &grad_bias}) {
    RequireType(*target, kFloatingTypes);
    if (!target->present) continue;
    params.addends[params.addend_count] = DescribeAddend(*target, gradients);
    params.addend_count += target->elements > 0;
  }
  if (out.elements > 0 || params.addend_count > 0) RunOnBackend(context, params);
}

}  // namespace
}  // namespace ferrule

ferrule_status ferrule_softmax_backward(const ferrule_context* context,
                                        const ferrule_softmax_backward_args* args) {
  return ferrule::Dispatch("softmax_backward", context, args, ferrule::SoftmaxBackward);
}

ferrule_status ferrule_log_softmax_backward(const ferrule_context* context,
                                            const ferrule_log_softmax_backward_args* args) {
  return ferrule::Dispatch("log_softmax_backward", context, args, ferrule::LogSoftmaxBackward);
}

ferrule_status ferrule_causal_softmax_backward(const ferrule_context* context,
                                               const ferrule_causal_softmax_backward_args* args) {
  return ferrule::Dispatch("causal_softmax_backward", context, args,
                           ferrule::CausalSoftmaxBackward);
}

ferrule_status ferrule_softmax_dropout_backward(const ferrule_context* context,
                                                const ferrule_softmax_dropout_backward_args* args) {
  return ferrule::Dispatch("softmax_dropout_backward", context, args,
                           ferrule::SoftmaxDropoutBackward);
}
