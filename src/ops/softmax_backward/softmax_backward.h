// The gradients of the softmax family: dx = y * (g - sum(y * g)), where g has passed the dropout.
// For log_softmax it is dx = g - exp(y) * sum(g).
#pragma once

#include "core/summed_rows.h"
#include "ops/softmax/softmax.h"

namespace ferrule {

struct SoftmaxBackwardParams {
  using Addend = SummedRows<SoftmaxParams::kRoles>;

  // The forward call's lines with the flow reversed: kProbabilities is y, kOut is its gradient, and
  // kInput, if present, receives dx. All three have one type.
  SoftmaxParams lines;
  // The gradients wanted for the mask and bias.
  Addend addends[2];
  int addend_count;

  bool has_rows() const { return lines.rows.count > 0; }
};

}  // namespace ferrule
