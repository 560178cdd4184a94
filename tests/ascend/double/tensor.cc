#include "tensor.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>
#include <type_traits>

namespace acl_double {
namespace {

std::set<const void*> alive;

struct Bf16 {
  explicit Bf16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const bool rounds_up = (wide & 0xFFFF) > 0x8000 || (wide & 0x1FFFF) == 0x18000;
    bits = std::isnan(value) ? 0x7FC0 : (wide >> 16) + rounds_up;
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

// Calls visit(element) for each element of the tensor, as its own type, in row-major order.
template <class Visit>
void ForEach(const aclTensor& tensor, const Visit& visit) {
  const auto walk = [&]<class Element>(Element* first) {
    const auto along = [&](const auto& self, Element* start, int64_t axis) -> void {
      if (axis == tensor.rank()) return visit(*start);
      const int64_t length = tensor.shape[axis];
      const int64_t stride = tensor.strides[axis];
      for (int64_t i = 0; i < length; ++i) self(self, start + i * stride, axis + 1);
    };
    along(along, first, 0);
  };
  void* memory = Backing(tensor.data, tensor.span_bytes());
  switch (tensor.dtype) {
    case ACL_FLOAT:
      return walk(static_cast<float*>(memory));
    case ACL_FLOAT16:
      return walk(static_cast<_Float16*>(memory));
    case ACL_BF16:
      return walk(static_cast<Bf16*>(memory));
    case ACL_INT8:
      return walk(static_cast<int8_t*>(memory));
    case ACL_INT16:
      return walk(static_cast<int16_t*>(memory));
    case ACL_INT32:
      return walk(static_cast<int32_t*>(memory));
    case ACL_INT64:
      return walk(static_cast<int64_t*>(memory));
    case ACL_UINT8:
    case ACL_BOOL:
      return walk(static_cast<uint8_t*>(memory));
  }
}

template <class Handle, class Make>
Handle* Create(const char* function, const Make& make) {
  Handle* handle = nullptr;
  Attempt(function, [&] { Enrol(handle = new Handle(make())); });
  return handle;
}

}  // namespace

int64_t SizeOf(aclDataType dtype) {
  if (dtype == ACL_INT64) return 8;
  if (IsOneOf(dtype, {ACL_FLOAT, ACL_INT32})) return 4;
  return IsOneOf(dtype, {ACL_INT8, ACL_UINT8, ACL_BOOL}) ? 1 : 2;
}

int64_t Count(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t length : shape) count *= length;
  return count;
}

bool IsOneOf(aclDataType dtype, Types types) { return std::ranges::count(types, dtype) > 0; }

void Enrol(const void* handle) {
  alive.insert(handle);
  ++tally().handles;
}

void RequireAlive(const void* handle) {
  Require(alive.contains(handle), "a handle must be alive, and an executor serves once");
}

bool Retire(const void* handle) {
  --tally().handles;
  return alive.erase(handle) > 0;
}

}  // namespace acl_double

using namespace acl_double;

int64_t aclTensor::span_bytes() const {
  int64_t span = 1;
  for (int64_t axis = 0; axis < rank(); ++axis) span += (shape[axis] - 1) * strides[axis];
  return span * SizeOf(dtype);
}

bool aclTensor::IsDense() const {
  int64_t inside = 1;
  for (int64_t axis = rank() - 1; axis >= 0; inside *= shape[axis--]) {
    if (shape[axis] != 1 && strides[axis] != inside) return false;
  }
  return true;
}

aclTensor aclTensor::Broadcast(const Shape& wide) const {
  Require(shape.size() <= wide.size(), "shapes must broadcast");
  aclTensor view = {data, dtype, wide, Shape(wide.size())};
  const size_t added = wide.size() - shape.size();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    Require(shape[axis] == 1 || shape[axis] == wide[added + axis], "shapes must broadcast");
    if (shape[axis] != 1) view.strides[added + axis] = strides[axis];
  }
  return view;
}

aclTensor aclTensor::Bits() const {
  if (!Is(kFloats)) return *this;
  return {data, dtype == ACL_FLOAT ? ACL_INT32 : ACL_INT16, shape, strides};
}

aclTensor aclTensor::WithAxisLast(int64_t axis) const {
  Require(0 <= axis && axis < rank(), "the axis must exist");
  aclTensor view = *this;
  std::swap(view.shape[axis], view.shape.back());
  std::swap(view.strides[axis], view.strides.back());
  return view;
}

template <class T>
std::vector<T> aclTensor::Read() const {
  std::vector<T> values(count());
  T* next = values.data();
  // NOLINTNEXTLINE(bugprone-signed-char-misuse): an int8 is a number.
  ForEach(*this, [&](const auto& element) { *next++ = static_cast<T>(element); });
  return values;
}

template <class T>
void aclTensor::Write(const std::vector<T>& values) const {
  const T* next = values.data();
  ForEach(*this, [&]<class Element>(Element& element) {
    const T value = *next++;
    // Cast's document says that NaN becomes the integer 0.
    element = static_cast<Element>(std::is_integral_v<Element> && std::isnan(value) ? 0 : value);
  });
}

template std::vector<float> aclTensor::Read() const;
template std::vector<int64_t> aclTensor::Read() const;
template void aclTensor::Write(const std::vector<float>&) const;
template void aclTensor::Write(const std::vector<int64_t>&) const;

aclTensor* aclCreateTensor(const int64_t* shape, uint64_t rank, aclDataType dtype,
                           const int64_t* strides, int64_t offset, aclFormat /*format*/,
                           const int64_t* storage_shape, uint64_t storage_rank, void* storage) {
  return Create<aclTensor>(__func__, [&] {
    aclTensor tensor = {static_cast<std::byte*>(storage) + offset * SizeOf(dtype), dtype,
                        Shape(shape, shape + rank), Shape(strides, strides + rank)};
    Require(rank <= 8, "rank must be at most 8");
    Require(reinterpret_cast<uintptr_t>(storage) % 32 == 0, "storage must be aligned to 32 bytes");
    Require(offset >= 0 && std::ranges::none_of(tensor.strides, [](int64_t n) { return n < 0; }),
            "strides and offset must not be negative");
    Require(tensor.count() > 0, "the double takes no empty tensor, as some operators do not");
    const int64_t bytes = Count({storage_shape, storage_shape + storage_rank}) * SizeOf(dtype);
    Require(offset * SizeOf(dtype) + tensor.span_bytes() <= bytes, "a view must fit its storage");
    Backing(storage, bytes);
    return tensor;
  });
}

aclTensorList* aclCreateTensorList(const aclTensor* const* tensors, uint64_t count) {
  return Create<aclTensorList>(__func__, [&] {
    std::for_each_n(tensors, count, RequireAlive);
    return aclTensorList{{tensors, tensors + count}};
  });
}

aclnnStatus aclDestroyTensorList(const aclTensorList* list) {
  std::ranges::for_each(list->tensors, aclDestroyTensor);
  return Destroy(list);
}

aclScalar* aclCreateScalar(void* value, aclDataType dtype) {
  return Create<aclScalar>(__func__, [&] {
    Require(IsOneOf(dtype, {ACL_FLOAT, ACL_INT64}), "the double has only f32 and int64 scalars");
    return dtype == ACL_FLOAT ? aclScalar{*static_cast<float*>(value)}
                              : aclScalar{*static_cast<int64_t*>(value)};
  });
}

aclIntArray* aclCreateIntArray(const int64_t* values, uint64_t count) {
  return Create<aclIntArray>(__func__, [&] {
    Require(count > 0, "an array must not be empty");
    return aclIntArray{{values, values + count}};
  });
}

aclnnStatus aclDestroyTensor(const aclTensor* tensor) { return Destroy(tensor); }
aclnnStatus aclDestroyScalar(const aclScalar* scalar) { return Destroy(scalar); }
aclnnStatus aclDestroyIntArray(const aclIntArray* array) { return Destroy(array); }
