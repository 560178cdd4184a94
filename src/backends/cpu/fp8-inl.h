// Rounds f32 to fp8: to nearest even, saturating, with NaN kept.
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

// Returns each byte in a lane of its own.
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

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
