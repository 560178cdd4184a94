// From checked views to what a kernel that works along the last axis takes.
#pragma once

#include <array>

#include "core/rows.h"
#include "core/view.h"

namespace ferrule {

inline Operand AlongRow(const View& view) {
  if (!view.present) return {};
  const int last = view.rank - 1;
  return {view.data, view.dtype, last < 0 || view.shape[last] == 1 ? 1 : view.strides[last]};
}

// Folds the leading `axes` axes, which have the first view's lengths. Other views may be null.
template <size_t kCount>
Rows<kCount> OuterAxes(const std::array<const View*, kCount>& views, int axes) {
  Rows<kCount> rows;
  for (int axis = axes - 1; axis >= 0; --axis) {
    typename Rows<kCount>::Axis own = {views[0]->shape[axis], {}};
    for (size_t role = 0; role < kCount; ++role) {
      if (views[role] != nullptr && views[role]->present)
        own.strides[role] = views[role]->strides[axis];
    }
    rows.AddOuter(own);
  }
  return rows;
}

}  // namespace ferrule
