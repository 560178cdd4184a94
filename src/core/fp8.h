// The two 8-bit floating formats that a KV cache can hold.
#pragma once

#include <cstdint>

namespace ferrule {

struct Fp8Format {
  static constexpr uint32_t kNan = 0x7F;  // A NaN in both formats.

  int mantissa_bits;
  float smallest_normal;
  float largest;
};

inline constexpr Fp8Format kE4M3 = {3, 0x1p-6F, 448.0F};
inline constexpr Fp8Format kE5M2 = {2, 0x1p-14F, 57344.0F};

}  // namespace ferrule
