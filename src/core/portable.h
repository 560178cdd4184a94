// For headers that kernels of every back end share. Those stay within C++17 and use no library.
#pragma once

#include <cstdint>

#ifdef __device__  // GPU sources include their vendor's header first.
#define FERRULE_HOST_DEVICE __host__ __device__
#define FERRULE_KEEP_LOOP _Pragma("unroll 1")
#else
#define FERRULE_HOST_DEVICE
#define FERRULE_KEEP_LOOP
#endif

namespace ferrule {

template <class T>
FERRULE_HOST_DEVICE constexpr T CeilDiv(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
FERRULE_HOST_DEVICE constexpr T RoundUp(T value, T multiple) {
  return CeilDiv(value, multiple) * multiple;
}

template <class T>
FERRULE_HOST_DEVICE constexpr T Clamp(T value, T lowest, T highest) {
  if (value < lowest) return lowest;
  return value > highest ? highest : value;
}

  // In pieces, as not every vendor is known to have a 128-bit type on the device.
  FERRULE_HOST_DEVICE constexpr uint64_t HighHalfOfProduct(uint64_t a, uint64_t b) {
    constexpr uint64_t kLow = 0xFFFFFFFF;
    const uint64_t middle = (a >> 32) * (b & kLow) + ((a & kLow) * (b & kLow) >> 32);
    const uint64_t other_middle = (a & kLow) * (b >> 32) + (middle & kLow);
    return (a >> 32) * (b >> 32) + (middle >> 32) + (other_middle >> 32);
  }

}  // namespace ferrule
