#include "core/view.h"

#include <algorithm>
#include <ostream>
#include <string>

namespace ferrule {
namespace {

// Past any address space, and small enough that sums of a few offsets cannot overflow.
constexpr int64_t kSizeLimit = int64_t{1} << 56;

void ReadShape(const ferrule_tensor& tensor, View& view) {
  if (tensor.rank < 0 || tensor.rank > FERRULE_MAX_RANK) {
    Refuse(FERRULE_INVALID_ARGUMENT, view.name, " has rank ", tensor.rank, ", expected 0 to ",
           FERRULE_MAX_RANK);
  }
  if (tensor.rank > 0 && tensor.shape == nullptr) {
    Refuse(FERRULE_INVALID_ARGUMENT, view.name, " has a null shape, expected ", tensor.rank,
           " lengths");
  }
  view.rank = tensor.rank;
  bool empty = false;
  bool valid = true;
  int64_t product = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    const int64_t length = view.shape[axis] = tensor.shape[axis];
    const int64_t stride = tensor.strides != nullptr ? tensor.strides[axis] : product;
    view.strides[axis] = length == 1 ? 0 : stride;
    empty |= length == 0;
    valid &=
        length >= 0 && !__builtin_mul_overflow(product, std::max<int64_t>(length, 1), &product);
  }
  if (!valid || product > kSizeLimit) {
    RefuseShape(view, "no negative length and at most 2^56 elements");
  }
  view.elements = empty ? 0 : product;
}

void ReadMemory(const ferrule_tensor& tensor, View& view) {
  const int64_t size = SizeOf(view.dtype);
  view.data = static_cast<std::byte*>(tensor.data);
  view.lowest = view.highest = reinterpret_cast<uintptr_t>(tensor.data);
  if (view.data == nullptr) {
    Refuse(FERRULE_INVALID_ARGUMENT, view.name, " has a null data pointer, expected memory for ",
           view.elements, " elements");
  }
  if ((view.lowest & (size - 1)) != 0) {
    Refuse(FERRULE_INVALID_ARGUMENT, view.name, " starts at address ", tensor.data,
           ", expected a multiple of its element size ", size);
  }
  for (int axis = 0; axis < view.rank; ++axis) {
    int64_t reach = 0;
    const bool overflows =
        __builtin_mul_overflow(view.strides[axis], (view.shape[axis] - 1) * size, &reach);
    uintptr_t& end = reach < 0 ? view.lowest : view.highest;
    if (overflows || reach > kSizeLimit || reach < -kSizeLimit ||
        __builtin_add_overflow(end, reach, &end)) {
      Refuse(FERRULE_INVALID_ARGUMENT, view.name, " has stride ", view.strides[axis], " on axis ",
             axis, ", expected one that stays within the address space");
    }
  }
}

bool HasShape(const View& view, std::span<const int64_t> shape) {
  return !view.present || std::ranges::equal(view.dims(), shape);
}

}  // namespace

View OptionalView(const char* name, const ferrule_tensor* tensor) {
  View view;
  view.name = name;
  if (tensor == nullptr) return view;
  if (tensor->dtype < FERRULE_F32 || tensor->dtype > FERRULE_BOOL) {
    Refuse(FERRULE_INVALID_TYPE, name, " has type code ", tensor->dtype,
           ", expected a ferrule_dtype");
  }
  view.present = true;
  view.dtype = static_cast<DType>(tensor->dtype);
  ReadShape(*tensor, view);
  if (view.elements > 0) {
    ReadMemory(*tensor, view);
  } else {
    std::ranges::fill(view.strides, 0);
  }
  return view;
}

View RequiredView(const char* name, const ferrule_tensor* tensor) {
  if (tensor == nullptr) Refuse(FERRULE_INVALID_ARGUMENT, name, " is null, expected a tensor");
  return OptionalView(name, tensor);
}

void RequireType(const View& view, DTypes allowed, const char* why) {
  if (!view.present || std::ranges::find(allowed, view.dtype) != allowed.end()) return;
  std::string names;
  for (const DType& dtype : allowed) {
    if (!names.empty()) names += &dtype == allowed.end() - 1 ? " or " : ", ";
    names += NameOf(dtype);
  }
  Refuse(FERRULE_INVALID_TYPE, view.name, " has type ", NameOf(view.dtype), ", expected ", names,
         why);
}

void RequireSameType(const View& view, const View& model) {
  if (view.present && view.dtype != model.dtype) {
    Refuse(FERRULE_INVALID_TYPE, view.name, " has type ", NameOf(view.dtype), ", expected ",
           NameOf(model.dtype), " like ", model.name);
  }
}

void RequireSameShape(const View& view, const View& model) {
  if (!HasShape(view, model.dims())) RefuseShape(view, Listed{model.dims()}, " like ", model.name);
}

void RequireShape(const View& view, std::span<const int64_t> shape, const char* why) {
  if (!HasShape(view, shape)) RefuseShape(view, Listed{shape}, why);
}

void RequireRank(const View& view, int rank, const char* axes) {
  if (view.present && view.rank != rank) RefuseShape(view, axes);
}

View BroadcastTo(const View& view, const View& model) {
  View result = view;
  if (!view.present) return result;
  const int added = model.rank - view.rank;
  bool fits = added >= 0;
  for (int axis = 0; fits && axis < model.rank; ++axis) {
    const int64_t length = axis < added ? 1 : view.shape[axis - added];
    fits = length == 1 || length == model.shape[axis];
    result.shape[axis] = model.shape[axis];
    result.strides[axis] = length == 1 ? 0 : view.strides[axis - added];
  }
  if (!fits) RefuseShape(view, "one that broadcasts to ", model.name, "'s ", Listed{model.dims()});
  result.rank = model.rank;
  result.elements = model.elements;
  return result;
}

const char* NameOf(DType dtype) {
  static constexpr const char* kNames[] = {"float32",     "float16", "bfloat16", "float64",
                                           "int32",       "int64",   "uint8",    "float8_e4m3fn",
                                           "float8_e5m2", "bool"};
  return kNames[dtype - FERRULE_F32];
}

std::ostream& operator<<(std::ostream& stream, Listed list) {
  stream << '[';
  for (size_t i = 0; i < list.values.size(); ++i) stream << (i == 0 ? "" : ", ") << list.values[i];
  return stream << ']';
}

}  // namespace ferrule
