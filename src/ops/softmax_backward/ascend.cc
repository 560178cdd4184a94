#include <aclnnop/aclnn_logsoftmax_backward.h>
#include <aclnnop/aclnn_softmax_backward.h>

#include <optional>
#include <span>

#include "backends/ascend/kernel.h"
#include "backends/ascend/operators.h"
#include "backends/ascend/row_sums.h"
#include "ops/softmax/ascend_lines.h"
#include "ops/softmax_backward/softmax_backward.h"

namespace ferrule::ascend {
namespace {

using enum SoftmaxParams::Role;

// Writes the input's gradient if it is wanted, and returns it dense. It is f32 if `summed`.
Tensor InputGradient(Plan& plan, const SoftmaxParams& params, bool summed) {
  const Lines lines(params);
  Tensor g = lines.Operand(kOut, "grad_out");
  Tensor y =
      lines.Operand(kProbabilities, params.logarithm ? "log_probabilities" : "probabilities");
  if (summed || params.dropout.active) {
    g = Dense(plan, g, ACL_FLOAT);
    y = Dense(plan, y, ACL_FLOAT);
  }
  if (params.dropout.active) g = Drop(plan, g, params.dropout);

  // What is hidden may be NaN, and must reach nothing.
  const auto hidden = params.queries > 0 ? std::optional(HiddenKeys(plan, params)) : std::nullopt;
  if (hidden) {
    for (Tensor* operand : {&g, &y}) {
      *operand = Clone(plan, *operand, operand->dtype);
      FillHidden(plan, *operand, *hidden, 0);
    }
  }

  const Tensor out =
      lines.Has(kInput) ? lines.Operand(kInput, "out") : plan.Empty(y.shape, y.dtype);
  Tensor dx = Staging(plan, out, y.dtype, y);
  if (params.logarithm) {
    FERRULE_ACLNN(plan, LogSoftmaxBackward, g, y, lines.axis(), dx);
  } else {
    FERRULE_ACLNN(plan, SoftmaxBackward, g, y, lines.axis(), dx);
  }
  if (hidden) FillHidden(plan, dx, *hidden, 0);
  Deliver(plan, out, dx);
  return dx;
}

void SoftmaxBackward(Plan& plan, const SoftmaxBackwardParams& params) {
  std::optional<Tensor> dx;
  if (params.has_rows()) dx = InputGradient(plan, params.lines, params.addend_count > 0);
  for (const auto& addend : std::span(params.addends, params.addend_count)) {
    SumRows(plan, "grad_mask or grad_bias", addend, dx ? &*dx : nullptr);
  }
}

const Offered<SoftmaxBackwardParams, SoftmaxBackward> kOffered;

}  // namespace
}  // namespace ferrule::ascend
