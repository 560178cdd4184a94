// Between f32 and fp8.
#if defined(FERRULE_CPU_FP8_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_FP8_INL_H_
#undef FERRULE_CPU_FP8_INL_H_
#else
#define FERRULE_CPU_FP8_INL_H_
#endif

#include "backends/cpu/vectors-inl.h"
#include "core/fp8.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// Rounds to nearest even, saturating, with NaN kept. Returns each byte in a lane of its own.
template <class D>
HWY_INLINE hn::Vec<hn::RebindToSigned<D>> EncodeFp8(D d, hn::Vec<D> v, const Fp8Format format) {
  const hn::RebindToSigned<D> bits;
  const int dropped_bits = hwy::MantissaBits<float>() - format.mantissa_bits;
  const auto smallest_normal = hn::BitCast(bits, hn::Set(d, format.smallest_normal));

  const auto magnitude = hn::Min(hn::Abs(v), hn::Set(d, format.largest));
  // Subnormals are spaced like the lowest binade.
  const auto binade =
      hn::Max(hn::And(hn::BitCast(bits, magnitude), hn::Set(bits, hwy::ExponentMask<float>())),
              smallest_normal);
  // Beside this power of two f32 is spaced as fp8 is in that binade, so the addition rounds, and
  // leaves the number of steps from zero in the lowest bits.
  const auto rounder = hn::Add(binade, hn::Set(bits, dropped_bits << hwy::MantissaBits<float>()));
  const auto steps =
      hn::Sub(hn::BitCast(bits, hn::Add(magnitude, hn::BitCast(d, rounder))), rounder);
  const auto code =
      hn::Add(steps, hn::ShiftRightSame(hn::Sub(binade, smallest_normal), dropped_bits));

  const auto sign = hn::And(hn::BroadcastSignBit(hn::BitCast(bits, v)), hn::Set(bits, 0x80));
  const auto is_nan = hn::RebindMask(bits, hn::IsNaN(v));
  return hn::Or(sign, hn::IfThenElse(is_nan, hn::Set(bits, Fp8Format::kNan), code));
}

// Exact. A code's bits, moved to where f16 has them, are an f16 of the same value or, for e4m3, of
// 2^-8 times it.
template <bool kIsE4M3, class D>
HWY_INLINE VectorPair<D> DecodeFp8(D d, const uint8_t* codes) {
  const hn::Repartition<int16_t, D> halves;
  const hn::Rebind<int8_t, decltype(halves)> bytes;
  auto bits = hn::PromoteTo(halves, hn::LoadU(bytes, reinterpret_cast<const int8_t*>(codes)));
  if constexpr (kIsE4M3) {
    bits = hn::AndNot(hn::Set(halves, 0x4000), hn::ShiftLeft<7>(bits));
    // Only a NaN's magnitude carries into the top bit of the exponent.
    const auto carried = hn::Add(bits, hn::Set(halves, 0x80));
    bits = hn::OrAnd(bits, carried, hn::Set(halves, 0x4000));
  } else {
    bits = hn::ShiftLeft<8>(bits);
  }
  const auto widen = [&](auto half) FERRULE_INLINE {
    const auto wide = Widen(d, hn::BitCast(hn::Rebind<F16, D>(), half));
    return kIsE4M3 ? hn::Mul(wide, hn::Set(d, 0x1p8F)) : wide;
  };
  const hn::Half<decltype(halves)> half;
  return {widen(hn::LowerHalf(half, bits)), widen(hn::UpperHalf(half, bits))};
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
