// The two 16-bit floating formats.
#pragma once

#include <cmath>
#include <cstdint>

namespace emulator {

inline float Widen(uint16_t bits, bool half) {
  if (!half) return __builtin_bit_cast(float, uint32_t{bits} << 16);
  // By hand, as the compiler's routine is most of a test's time.
  const uint32_t magnitude = uint32_t{bits & 0x7FFFU} << 13;
  const uint32_t sign = uint32_t{bits & 0x8000U} << 16;
  if (magnitude >= 0x7C00 << 13) return __builtin_bit_cast(float, sign | magnitude | 0x7F800000);
  return __builtin_bit_cast(float, sign | magnitude) * 0x1p112F;
}

inline uint16_t Round(float value, bool half) {
  if (half) return __builtin_bit_cast(uint16_t, static_cast<_Float16>(value));
  const auto bits = __builtin_bit_cast(uint32_t, value);
  return std::isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

}  // namespace emulator
