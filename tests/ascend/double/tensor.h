// The double's handles, and how its operators read and write device memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <variant>
#include <vector>

#include "machine.h"

namespace acl_double {

using Shape = std::vector<int64_t>;
using Types = std::initializer_list<aclDataType>;

inline constexpr Types kFloats = {ACL_FLOAT, ACL_FLOAT16, ACL_BF16};
inline constexpr Types kIndices = {ACL_INT32, ACL_INT64};
inline constexpr Types kNumbers = {ACL_FLOAT, ACL_FLOAT16, ACL_BF16, ACL_INT32, ACL_INT64};

int64_t SizeOf(aclDataType dtype);
int64_t Count(const Shape& shape);
bool IsOneOf(aclDataType dtype, Types types);

void Enrol(const void* handle);
void RequireAlive(const void* handle);
// Whether it was alive. One that was not still lowers the tally, where tests will see it.
bool Retire(const void* handle);

template <class Handle>
aclnnStatus Destroy(const Handle* handle) {
  if (!Retire(handle)) return kBadParameter;
  delete handle;
  return ACL_SUCCESS;
}

}  // namespace acl_double

struct aclTensor {
  using Shape = acl_double::Shape;

  int64_t rank() const { return std::ssize(shape); }
  int64_t count() const { return acl_double::Count(shape); }
  int64_t span_bytes() const;
  bool Is(acl_double::Types types) const { return acl_double::IsOneOf(dtype, types); }
  bool IsDense() const;

  // The same tensor with a wider shape, by NumPy's rules.
  aclTensor Broadcast(const Shape& wide) const;
  // The same memory as integers, to move it bit for bit.
  aclTensor Bits() const;
  aclTensor WithAxisLast(int64_t axis) const;

  // In row-major order, converted. T is float or int64_t.
  template <class T>
  std::vector<T> Read() const;
  template <class T>
  void Write(const std::vector<T>& values) const;

  std::byte* data;  // The first element's address on the device.
  aclDataType dtype;
  Shape shape;
  Shape strides;
};

struct aclTensorList {
  std::vector<const aclTensor*> tensors;  // It owns them.
};

struct aclScalar {
  template <class T>
  T As() const {
    return std::visit([](auto own) { return static_cast<T>(own); }, value);
  }
  bool IsInteger() const { return std::holds_alternative<int64_t>(value); }

  std::variant<int64_t, float> value;
};

struct aclIntArray {
  acl_double::Shape values;
};
