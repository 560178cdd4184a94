#include <aclnnop/aclnn_logsoftmax.h>
#include <aclnnop/aclnn_softmax.h>

#include "backends/ascend/kernel.h"
#include "backends/ascend/operators.h"
#include "ops/softmax/ascend_lines.h"

namespace ferrule::ascend {
namespace {

using enum SoftmaxParams::Role;

// Makes the softmax of `scores` in `target`, or else in scratch, and returns it.
Tensor SoftmaxFor(Plan& plan, const Tensor& target, const Tensor& scores, int64_t axis) {
  Tensor result = Staging(plan, target, scores.dtype, scores);
  FERRULE_ACLNN(plan, Softmax, scores, axis, result);
  return result;
}

void Plain(Plan& plan, const Lines& lines, bool logarithm) {
  const Tensor x = lines.Operand(kInput, "x");
  const Tensor out = lines.Operand(kOut, "out");
  const Tensor scores = x.dtype == out.dtype ? x : Dense(plan, x, ACL_FLOAT);
  if (!logarithm) return Deliver(plan, out, SoftmaxFor(plan, out, scores, lines.axis()));
  const Tensor result = Staging(plan, out, scores.dtype, scores);
  FERRULE_ACLNN(plan, LogSoftmax, scores, lines.axis(), result);
  Deliver(plan, out, result);
}

void Causal(Plan& plan, const Lines& lines, const Tensor& hidden) {
  const Tensor x = lines.Operand(kInput, "x");
  const Tensor out = lines.Operand(kOut, "out");
  const Tensor scores = Clone(plan, x, x.dtype);
  FillHidden(plan, scores, hidden, -kInfinity);
  const Tensor result = SoftmaxFor(plan, out, scores, lines.axis());
  FillHidden(plan, result, hidden, 0);  // A row that sees NaN, or nothing, is NaN throughout.
  Deliver(plan, out, result);
}

// softmax_dropout's, before the dropout. They are f32 if anything is added or multiplied.
Tensor Probabilities(Plan& plan, const Lines& lines, const Tensor& target, bool drops) {
  Tensor scores = lines.Operand(kInput, "input");
  if (drops || lines.Has(kMask) || lines.Has(kBias)) scores = Dense(plan, scores, ACL_FLOAT);
  if (lines.Has(kMask)) scores = Add(plan, scores, lines.Operand(kMask, "mask").Unexpanded());
  if (lines.Has(kBias)) scores = Add(plan, scores, lines.Operand(kBias, "bias").Unexpanded());
  const Tensor masked = Equals(plan, Largest(plan, scores, lines.axis()), -kInfinity);
  Tensor result = SoftmaxFor(plan, target, scores, lines.axis());
  FillWhere(plan, result, masked, 0);
  return result;
}

void WithDropout(Plan& plan, const Lines& lines, const Dropout& dropout) {
  const Tensor out = lines.Operand(kOut, "out");
  const bool saves = lines.Has(kProbabilities);
  Tensor target = saves ? lines.Operand(kProbabilities, "probabilities") : out;
  if (dropout.active && !saves) target = plan.Empty(out.shape, ACL_FLOAT);
  const Tensor probabilities = Probabilities(plan, lines, target, dropout.active);
  if (saves) Deliver(plan, target, probabilities);
  if (!dropout.active) return Deliver(plan, out, probabilities);
  if (dropout.scale == 0) return Fill(plan, out, 0);
  // As factors, so that a row of NaN stays NaN where it is dropped.
  const Tensor factors = Drop(plan, Full(plan, out.shape, ACL_FLOAT, 1), dropout);
  MultiplyInto(plan, out, probabilities, factors);
}

void Softmax(Plan& plan, const SoftmaxParams& params) {
  const Lines lines(params);
  if (params.plain) return Plain(plan, lines, params.logarithm);
  if (params.queries > 0) return Causal(plan, lines, HiddenKeys(plan, params));
  WithDropout(plan, lines, params.dropout);
}

const Offered<SoftmaxParams, Softmax> kOffered;

}  // namespace
}  // namespace ferrule::ascend
