// What the softmax family shares with its gradients on Ascend.
#pragma once

#include "backends/ascend/plan.h"
#include "ops/softmax/softmax.h"

namespace ferrule::ascend {

// The operands as tensors of one shape.
class Lines {
 public:
  explicit Lines(const SoftmaxParams& params);

  bool Has(SoftmaxParams::Role role) const { return params_.operands[role].data != nullptr; }
  Tensor Operand(SoftmaxParams::Role role, const char* name) const;
  // The one that softmax works along: the last, unless the call is plain.
  int64_t axis() const { return axis_; }

 private:
  const SoftmaxParams& params_;
  int64_t axis_;
};

// Causal softmax's [queries, keys] of booleans, true where a query cannot see a key.
Tensor HiddenKeys(Plan& plan, const SoftmaxParams& params);

// Sets the hidden elements of a dense tensor.
void FillHidden(Plan& plan, const Tensor& x, const Tensor& hidden, float value);

// `x` with each element dropped or scaled.
Tensor Drop(Plan& plan, const Tensor& x, const Dropout& dropout);

}  // namespace ferrule::ascend
