#include "ops/softmax/arguments.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <span>
#include <utility>

namespace ferrule {
namespace {

using enum SoftmaxParams::Role;
using Axis = Rows<kRoles>::Axis;

// Orders axes as they lie in memory, innermost first, so that more of them fold and rows that share
// cache lines, in either operand, are handled together.
void SortByMemoryOrder(std::span<Axis> axes) {
  const auto distance = [](const Axis& axis) {
    const int64_t out = std::abs(axis.strides[kOut]);
    const int64_t input = axis.strides[kInput] == 0 ? out : std::abs(axis.strides[kInput]);
    return std::pair(std::min(input, out), input);
  };
  for (auto rest = axes.begin(); rest != axes.end(); ++rest) {
    std::iter_swap(rest, std::ranges::min_element(rest, axes.end(), {}, distance));
  }
}

}  // namespace

SoftmaxParams DescribeRows(const SoftmaxViews& views, const View& model, int dim, bool plain) {
  const auto stride = [&](int role, int axis) {
    return views[role] != nullptr && axis < views[role]->rank ? views[role]->strides[axis] : 0;
  };
  SoftmaxParams params;
  params.length = model.rank == 0 ? 1 : model.shape[dim];
  params.plain = plain;
  params.logarithm = false;
  params.queries = 0;
  params.zero_masked_rows = false;
  params.dropout = {};
  for (int role = 0; role < kRoles; ++role) {
    const View* view = views[role];
    params.operands[role] = {.data = view != nullptr ? view->data : nullptr,
                             .dtype = view != nullptr ? view->dtype : model.dtype,
                             .stride = params.length == 1 ? 1 : stride(role, dim)};
  }

  Axis axes[FERRULE_MAX_RANK];
  size_t count = 0;
  for (int axis = model.rank - 1; axis >= 0; --axis) {
    if (axis == dim || model.shape[axis] == 1) continue;
    axes[count].length = model.shape[axis];
    for (int role = 0; role < kRoles; ++role) axes[count].strides[role] = stride(role, axis);
    ++count;
  }
  if (plain && count > 1) SortByMemoryOrder({axes, count});
  for (const Axis& axis : std::span(axes, count)) params.rows.AddOuter(axis);
  return params;
}

int ReadDim(int64_t dim, const View& view) {
  const int axes = LastAxis(view) + 1;
  if (dim < -axes || dim >= axes) {
    Refuse(FERRULE_INVALID_INDEX, "dim is ", dim, ", expected ", -axes, " to ", axes - 1, " for ",
           view.name, " of shape ", Listed{view.dims()});
  }
  return static_cast<int>(dim < 0 ? dim + axes : dim);
}

int64_t ReadQueries(const View& view) {
  if (view.rank < 2) RefuseShape(view, "[..., queries, keys]");
  return view.shape[view.rank - 2];
}

View ReadScalarTensor(const char* name, const ferrule_tensor* tensor) {
  const View view = OptionalView(name, tensor);
  RequireType(view, {FERRULE_I64});
  if (view.present && view.elements != 1) RefuseShape(view, "one value");
  return view;
}

Dropout DescribeDropout(double p, bool is_training, KernelScalar seed, KernelScalar offset) {
  if (std::isnan(p) || p < 0 || p > 1) {
    Refuse(FERRULE_INVALID_ARGUMENT, "dropout_prob is ", p, ", expected 0 to 1");
  }
  constexpr double kLargestDraw = std::numeric_limits<uint32_t>::max();
  return {.active = p > 0 && is_training,
          .threshold = static_cast<uint32_t>(std::min(p * 0x1p32, kLargestDraw)),
          .scale = p < 1 ? 1 / (1 - p) : 0,
          .seed = seed,
          .offset = offset};
}

}  // namespace ferrule
