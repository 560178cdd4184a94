#include "ops/softmax/ascend_lines.h"

#include <aclnnop/aclnn_dropout_do_mask.h>
#include <aclnnop/aclnn_dropout_gen_mask.h>

#include <algorithm>

#include "backends/ascend/operators.h"

namespace ferrule::ascend {
namespace {

// A number becomes a tensor too, so that both kinds of seed meet one generator.
Tensor OnDevice(Plan& plan, const char* name, const KernelScalar& scalar) {
  if (scalar.address != nullptr) return Argument(name, scalar.address, FERRULE_I64, {1}, {1});
  return Full(plan, {1}, ACL_INT64, static_cast<int64_t>(scalar.value));
}

}  // namespace

Lines::Lines(const SoftmaxParams& params) : params_(params), axis_(params.rows.rank) {
  if (!params.plain || params.length == 1) return;
  // Back among the axes where it lies in memory, so that a dense tensor is seen as dense.
  const int64_t stride = params.operands[SoftmaxParams::kOut].stride;
  for (int i = 0; i < params.rows.rank && params.rows.count > 1; ++i) {
    axis_ -= params.rows.axes[i].strides[SoftmaxParams::kOut] < stride;
  }
}

Tensor Lines::Operand(SoftmaxParams::Role role, const char* name) const {
  const auto& operand = params_.operands[role];
  Tensor tensor = Argument(name, operand.data, operand.dtype, params_.rows, role, {params_.length},
                           {operand.stride});
  for (Shape* values : {&tensor.shape, &tensor.strides}) {
    std::rotate(values->begin() + axis_, values->end() - 1, values->end());
  }
  return tensor;
}

Tensor HiddenKeys(Plan& plan, const SoftmaxParams& params) {
  return UpperTriangle(plan, params.queries, params.length, params.VisibleColumns(0));
}

void FillHidden(Plan& plan, const Tensor& x, const Tensor& hidden, float value) {
  const Shape matrices = {x.elements() / hidden.elements(), hidden.shape[0], hidden.shape[1]};
  FillWhere(plan, x.Reshaped(matrices), hidden, value);
}

Tensor Drop(Plan& plan, const Tensor& x, const Dropout& dropout) {
  const double probability = dropout.scale == 0 ? 1 : 1 - 1 / dropout.scale;
  const Tensor seed = OnDevice(plan, "seed", dropout.seed);
  const Tensor offset = OnDevice(plan, "offset", dropout.offset);
  const Tensor bits = plan.Empty({RoundUp<int64_t>(x.elements(), 128) / 8}, ACL_UINT8);
  FERRULE_ACLNN(plan, DropoutGenMaskV2Tensor, Shape{x.elements()}, probability, seed, offset,
                /*offset=*/0, ACL_FLOAT, bits);
  Tensor out = plan.Empty(x.shape, x.dtype);
  FERRULE_ACLNN(plan, DropoutDoMask, x, bits, probability, out);
  return out;
}

}  // namespace ferrule::ascend
