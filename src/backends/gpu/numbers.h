// Element types, small arrays of numbers in registers, and the arithmetic that kernels share.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "backends/gpu/vendor.h"
#include "core/dtype.h"

namespace ferrule::gpu {

// Bits only, so that no vendor's type reaches a kernel.
enum class Half : uint16_t {};
enum class BFloat : uint16_t {};

template <class T>
using Arithmetic = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls `body` with a value of the C++ type for an f32, f16 or bf16 `dtype`. For the host.
template <class Body>
void WithDataType(DType dtype, const Body& body) {
  if (dtype == FERRULE_F32) return body(float{});
  if (dtype == FERRULE_F16) return body(Half{});
  body(BFloat{});
}

// It stays in registers only while every index is a constant, so unroll each loop over it.
template <class T, int kSize>
struct Array {
  FERRULE_DEVICE static Array Filled(T value) {
    Array result;
#pragma unroll
    for (int i = 0; i < kSize; ++i) result[i] = value;
    return result;
  }

  FERRULE_DEVICE T& operator[](int i) { return values[i]; }
  FERRULE_DEVICE const T& operator[](int i) const { return values[i]; }

  FERRULE_DEVICE void operator+=(const Array& other) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] += other[i];
  }

  T values[kSize];
};

template <class Number, class T>
FERRULE_DEVICE Number Widen(T value) {
  if constexpr (std::is_same_v<T, Half>) {
    return Vendor::WidenHalf(static_cast<uint16_t>(value));
  } else if constexpr (std::is_same_v<T, BFloat>) {
    return __uint_as_float(static_cast<uint32_t>(value) << 16);
  } else {
    return static_cast<Number>(value);
  }
}

// To nearest even, in one word.
template <class T>
FERRULE_DEVICE uint32_t RoundPair(float low, float high) {
  return std::is_same_v<T, Half> ? Vendor::RoundToHalves(low, high)
                                 : Vendor::RoundToBFloats(low, high);
}

FERRULE_DEVICE bool IsFinite(float x) { return fabsf(x) < INFINITY; }

template <class Integer>
FERRULE_DEVICE Integer Min(Integer a, Integer b) {
  return a < b ? a : b;
}
template <class Integer>
FERRULE_DEVICE Integer Max(Integer a, Integer b) {
  return a > b ? a : b;
}

// Both pass over a NaN.
FERRULE_DEVICE float Max(float a, float b) { return fmaxf(a, b); }
FERRULE_DEVICE double Max(double a, double b) { return fmax(a, b); }

inline constexpr float kLog2E = 1.44269504F;

FERRULE_DEVICE float Exp(float x) { return Vendor::Exp2(x * kLog2E); }
FERRULE_DEVICE double Exp(double x) { return exp(x); }
FERRULE_DEVICE float Log(float x) { return logf(x); }
FERRULE_DEVICE double Log(double x) { return log(x); }

}  // namespace ferrule::gpu
