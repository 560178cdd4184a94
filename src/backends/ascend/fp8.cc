#include "backends/ascend/fp8.h"

#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "backends/ascend/operators.h"

namespace ferrule::ascend {
namespace {

constexpr int kSign = 0x80;

Tensor Scales(Plan& plan, const PagedCache& cache, const char* name) {
  if (cache.scales == nullptr) return Full(plan, {1}, ACL_FLOAT, cache.scale);
  return Argument(name, cache.scales, FERRULE_F32, {cache.heads, 1}, {cache.scale_stride, 0})
      .Unexpanded();
}

float ValueOf(int code, const Fp8Format& format) {
  if (code >= kSign) return -ValueOf(code - kSign, format);
  const int one = 1 << format.mantissa_bits;
  const int binade = code < one ? 0 : code / one - 1;
  const float value = std::ldexp(static_cast<float>(code - binade * one) * format.smallest_normal,
                                 binade - format.mantissa_bits);
  if (value <= format.largest) return value;
  return code % one == 0 ? kInfinity : std::numeric_limits<float>::quiet_NaN();
}

}  // namespace

// The steps of cpu/fp8-inl.h, with the small integers held in f32.
Tensor EncodeFp8(Plan& plan, const Tensor& x, const Fp8Format& format, const PagedCache& cache,
                 const char* scale_name) {
  const auto masked = [&](const Tensor& floats, int64_t mask) {
    return KeepBits(plan, floats.Reinterpreted(ACL_INT32), mask);
  };
  const Tensor scaled = Divide(plan, Dense(plan, x, ACL_FLOAT), Scales(plan, cache, scale_name));
  const Tensor magnitude =
      Clamp(plan, masked(scaled, 0x7FFFFFFF).Reinterpreted(ACL_FLOAT), 0.0F, format.largest);
  const Tensor binade =
      masked(Clamp(plan, magnitude, format.smallest_normal, format.largest), 0x7F800000);
  const float dropped = std::ldexp(1.0F, 23 - format.mantissa_bits);
  const Tensor steps = masked(Add(plan, magnitude, binade.Reinterpreted(ACL_FLOAT), dropped), 0xFF);
  const auto lowest = static_cast<float>(std::bit_cast<int32_t>(format.smallest_normal));
  const Tensor above_lowest = Shift(plan, Dense(plan, binade, ACL_FLOAT), -lowest);
  const Tensor code = Add(plan, Dense(plan, steps, ACL_FLOAT), above_lowest, 1 / dropped);
  FillWhere(plan, code, Differs(plan, scaled, scaled), int64_t{Fp8Format::kNan});
  // An int32's sign bit is -2^31, and an int8's is -2^7.
  const Tensor sign = Dense(plan, masked(scaled, INT32_MIN), ACL_FLOAT);
  return Dense(plan, Add(plan, code, sign, 0x1p-24F), ACL_INT8);
}

Tensor DecodeFp8(Plan& plan, const Tensor& codes, const Fp8Format& format, const PagedCache& cache,
                 const char* scale_name) {
  std::vector<int64_t> bits(2 * size_t{kSign});
  for (int code = 0; code < 2 * kSign; ++code) {
    bits[code] = std::bit_cast<int32_t>(ValueOf(code, format));
  }
  const Tensor table = Dense(plan, plan.Upload(bits), ACL_INT32).Reinterpreted(ACL_FLOAT);
  const Tensor indices = Dense(plan, codes.Reinterpreted(ACL_UINT8), ACL_INT32).Flat();
  const Tensor values = SelectRows(plan, table, indices).Reshaped(codes.shape);
  return Multiply(plan, values, Scales(plan, cache, scale_name));
}

}  // namespace ferrule::ascend
