// Scales f32 and rounds it to fp8: to nearest even, saturating, with NaN kept. And the way back.
#pragma once

#include <cstdint>

#include "backends/gpu/fragment.h"
#include "core/fp8.h"

namespace ferrule::gpu {

// cpu/fp8-inl.h explains the steps.
FERRULE_DEVICE uint8_t EncodeFp8(float value, const Fp8Format& format) {
  const int dropped_bits = 23 - format.mantissa_bits;
  const float magnitude = fminf(fabsf(value), format.largest);
  const uint32_t binade = __float_as_uint(fmaxf(magnitude, format.smallest_normal)) & 0x7F800000;
  const uint32_t rounder = binade + (dropped_bits << 23);
  const uint32_t steps = __float_as_uint(magnitude + __uint_as_float(rounder)) - rounder;
  const uint32_t code =
      steps + ((binade - __float_as_uint(format.smallest_normal)) >> dropped_bits);
  const bool is_nan = value != value;  // NOLINT(misc-redundant-expression)
  return (is_nan ? Fp8Format::kNan : code) | (__float_as_uint(value) >> 24 & 0x80);
}

// Each value / scale. Two multiply-adds correct a product with the reciprocal to the very bits of
// a division, at a third of its cost (Brisebarre, Muller and Raina, 2004).
template <int kSize>
FERRULE_DEVICE Array<float, kSize> Divided(Array<float, kSize> values, float scale) {
  constexpr float kFarFromOverflow = 0x1p40F;
  if (scale >= 1 / kFarFromOverflow && scale <= kFarFromOverflow) {
    const float reciprocal = 1 / scale;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const float estimate = values[i] * reciprocal;
      const float corrected = fmaf(-fmaf(estimate, scale, -values[i]), reciprocal, estimate);
      values[i] = fabsf(estimate) < kFarFromOverflow ? corrected : estimate;  // Which saturates.
    }
    return values;
  }
#pragma unroll
  for (int i = 0; i < kSize; ++i) values[i] /= scale;
  return values;
}

template <int kSize, class Hardware = Vendor>
FERRULE_DEVICE Array<uint8_t, kSize> EncodeFp8(const Array<float, kSize>& values,
                                               const Fp8Format& format) {
  Array<uint8_t, kSize> codes;
#pragma unroll
  for (int i = 0; i < kSize; i += 2) {
    if constexpr (Hardware::kConvertsFp8) {
      const uint16_t both =
          Hardware::RoundToFp8s(values[i], values[i + 1], format.mantissa_bits == 3);
      codes[i] = both & 0xFF;
      codes[i + 1] = both >> 8;
    } else {
      codes[i] = EncodeFp8(values[i], format);
      codes[i + 1] = EncodeFp8(values[i + 1], format);
    }
  }
  return codes;
}

// Exact. e5m2 is the upper byte of an f16, and e4m3 is one whose exponent is 8 too small.
template <int kSize, class Hardware = Vendor>
FERRULE_DEVICE Array<float, kSize> DecodeFp8(const Pack<uint8_t, kSize>& codes, bool e4m3) {
  Array<float, kSize> values;
  if (!e4m3) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = Vendor::WidenHalf(codes.Get(i) << 8);
  } else if constexpr (Hardware::kConvertsFp8) {
#pragma unroll
    for (int i = 0; i < kSize; i += 2) {
      const uint32_t both = Hardware::E4m3sToHalves(codes.words[i / 4] >> (i % 4 * 8));
      values[i] = Vendor::WidenHalf(both & 0xFFFF);
      values[i + 1] = Vendor::WidenHalf(both >> 16);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const uint32_t magnitude = codes.Get(i) & 0x7F;
      const float value = Vendor::WidenHalf((codes.Get(i) & 0x80) << 8 | magnitude << 7) * 256;
      values[i] = magnitude == Fp8Format::kNan ? NAN : value;
    }
  }
  return values;
}

}  // namespace ferrule::gpu
