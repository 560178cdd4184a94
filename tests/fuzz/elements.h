// A tensor's elements, one at a time and with none of Ferrule's code.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "../emulator/halves.h"
#include "../native/call.h"
#include "draft.h"

inline int64_t SizeOf(int32_t dtype) {
  if (dtype == FERRULE_F64 || dtype == FERRULE_I64) return 8;
  if (dtype == FERRULE_F32 || dtype == FERRULE_I32) return 4;
  return dtype == FERRULE_F16 || dtype == FERRULE_BF16 ? 2 : 1;
}

inline bool IsEmpty(const Shape& shape) { return std::ranges::count(shape, 0) > 0; }

inline int64_t Count(const Shape& shape) {
  int64_t count = IsEmpty(shape) ? 0 : 1;
  for (const int64_t length : shape) count *= length;
  return count;
}

// Calls visit(address) in row-major order.
template <class Visit>
void ForEachElement(const Call::Tensor& tensor, const Visit& visit) {
  Shape index(tensor.shape.size());
  int64_t offset = 0;
  for (int64_t left = Count(tensor.shape); left > 0; --left) {
    visit(static_cast<char*>(tensor.view.data) + offset * SizeOf(tensor.view.dtype));
    for (int64_t axis = std::ssize(index) - 1; axis >= 0; --axis) {
      if (++index[axis] < tensor.shape[axis]) {
        offset += tensor.strides[axis];
        break;
      }
      offset -= (tensor.shape[axis] - 1) * tensor.strides[axis];
      index[axis] = 0;
    }
  }
}

template <class T>
T Load(const char* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

// A byte is taken as an integer.
inline double Read(const char* address, int32_t dtype) {
  if (dtype == FERRULE_F64) return Load<double>(address);
  if (dtype == FERRULE_F32) return Load<float>(address);
  if (dtype == FERRULE_I64) return static_cast<double>(Load<int64_t>(address));
  if (dtype == FERRULE_I32) return Load<int32_t>(address);
  if (SizeOf(dtype) == 1) return Load<uint8_t>(address);
  return emulator::Widen(Load<uint16_t>(address), dtype == FERRULE_F16);
}

// Integers saturate. A byte gets a moderate fp8 value.
inline void Write(char* address, int32_t dtype, double value) {
  const auto store = [&](auto stored) { std::memcpy(address, &stored, sizeof stored); };
  int64_t whole = INT64_MIN;
  if (value >= 0x1p63) whole = INT64_MAX;
  if (std::abs(value) < 0x1p63) whole = static_cast<int64_t>(value);
  if (dtype == FERRULE_F64) return store(value);
  if (dtype == FERRULE_F32) return store(static_cast<float>(value));
  if (dtype == FERRULE_I64) return store(whole);
  if (dtype == FERRULE_I32)
    return store(static_cast<int32_t>(std::clamp<int64_t>(whole, INT32_MIN, INT32_MAX)));
  if (SizeOf(dtype) == 1) return store(static_cast<uint8_t>((value < 0 ? 0xB8 : 0x38) + whole % 5));
  store(emulator::Round(static_cast<float>(value), dtype == FERRULE_F16));
}
