// The gradient of a broadcast operand.
#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "backends/ascend/operators.h"
#include "core/summed_rows.h"

namespace ferrule::ascend {

// `terms` is dense and holds every row. It may be null if there are none to sum.
template <int kOperands>
void SumRows(Plan& plan, const char* name, const SummedRows<kOperands>& sums, const Tensor* terms) {
  using Sums = SummedRows<kOperands>;
  using Axis = Rows<Sums::kOffsets>::Axis;
  std::vector<Axis> axes;
  for (const auto* rows : {&sums.kept, &sums.summed}) {
    for (const Axis& axis : std::span(rows->axes, rows->rank)) {
      if (axis.length > 1) axes.push_back(axis);
    }
  }
  std::ranges::sort(axes, std::greater(), [](const Axis& a) { return a.strides[Sums::kNumber]; });

  Shape shape;
  Shape strides;
  Shape summed;
  for (const Axis& axis : axes) {
    if (axis.strides[Sums::kTarget] == 0) summed.push_back(std::ssize(shape));
    shape.push_back(axis.length);
    strides.push_back(axis.strides[Sums::kTarget]);
  }
  if (sums.length > 1 || shape.empty()) {
    shape.push_back(sums.length);
    strides.push_back(sums.stride);
  }

  const Tensor target = Argument(name, sums.data, sums.dtype, shape, strides).Unexpanded();
  if (sums.summed.count == 0) return Fill(plan, target, 0);
  const Tensor rows = terms->Reshaped(shape);
  Copy(plan, target, summed.empty() ? rows : Sum(plan, rows, summed));
}

}  // namespace ferrule::ascend
