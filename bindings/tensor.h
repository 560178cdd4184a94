// A Python array, seen without a copy as the C ABI wants it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "devices.h"
#include "errors.h"

namespace ferrule::python {

enum class Kind : uint8_t { kNumpy, kTorch, kForeign };

inline int64_t CountElements(const int64_t* shape, int rank) {
  uint64_t elements = 1;
  for (int axis = 0; axis < rank; ++axis) elements *= shape[axis];
  return static_cast<int64_t>(elements);
}

struct Tensor {
  // NOLINTNEXTLINE(*-use-equals-default): unlike the default, this zeroes no arrays.
  Tensor() {}
  Tensor(const Tensor&) = delete;
  Tensor& operator=(const Tensor&) = delete;

  // Refuses a rank past the limit, and points `view` at this object's own shape and strides.
  void SetRank(int rank) {
    if (rank < 0 || rank > FERRULE_MAX_RANK) {
      Refuse(FERRULE_INVALID_ARGUMENT, name,
             "has rank " + std::to_string(rank) + ", expected 0 to " +
                 std::to_string(FERRULE_MAX_RANK));
    }
    view.rank = rank;
    view.shape = shape;
    view.strides = strides;
  }

  int64_t Elements() const { return CountElements(shape, view.rank); }

  // 0 for an axis that it lacks, which the operator then refuses. Negative counts from the end.
  int64_t Length(int axis) const {
    if (axis < 0) axis += view.rank;
    return axis >= 0 && axis < view.rank ? shape[axis] : 0;
  }

  bool IsExpanded() const {
    for (int axis = 0; axis < view.rank; ++axis) {
      if (shape[axis] > 1 && strides[axis] == 0) return Elements() > 0;
    }
    return false;
  }

  ferrule_tensor view;
  int64_t shape[FERRULE_MAX_RANK];
  int64_t strides[FERRULE_MAX_RANK];
  Name name;
  nb::handle object;
  nb::object keep_alive;  // What owns the memory, where `object` may not.
  Device device;
  void* stream;  // On a GPU, its library's current one.
  Kind kind;
  bool read_only = false;
  bool requires_grad = false;
};

// The shape and type of a result.
struct Form {
  explicit Form(const Tensor& model) : dtype(model.view.dtype), rank(model.view.rank) {
    std::copy_n(model.shape, rank, shape);
  }

  // A rank of 0 stays, for the operator to refuse.
  Form WithLastAxis(int64_t length) const {
    Form form = *this;
    if (rank > 0) form.shape[rank - 1] = length;
    return form;
  }

  Form WithoutLastAxis(int32_t type) const {
    Form form = *this;
    form.dtype = type;
    form.rank = std::max(rank - 1, 0);
    return form;
  }

  int64_t Elements() const { return CountElements(shape, rank); }

  nb::tuple Shape() const {
    nb::list lengths;
    for (int axis = 0; axis < rank; ++axis) lengths.append(shape[axis]);
    return nb::tuple(lengths);
  }

  int32_t dtype;
  int rank;
  int64_t shape[FERRULE_MAX_RANK];
};

}  // namespace ferrule::python
