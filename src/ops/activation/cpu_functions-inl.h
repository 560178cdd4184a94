// Each activation is x times a weight from 0 to 1, which keeps its digits however small it is.
#if defined(FERRULE_ACTIVATION_CPU_FUNCTIONS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_ACTIVATION_CPU_FUNCTIONS_INL_H_
#undef FERRULE_ACTIVATION_CPU_FUNCTIONS_INL_H_
#else
#define FERRULE_ACTIVATION_CPU_FUNCTIONS_INL_H_
#endif

#include <array>
#include <numbers>

#include "backends/cpu/exp-inl.h"
#include "ops/activation/activation.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// The normal distribution's tail past a is exp(-a^2 / 2) t (c[0] + c[1] t + ...), for
// t = 1 / (1 + kSlope a). Fitted for relative error, for a up to 20, and exactly 1/2 at 0.
struct TailFor16Bits {  // 5.2e-5
  static constexpr float kSlope = 0.38F;
  static constexpr std::array<float, 5> kCoefficients = {0.15127492F, 0.157295361F, 0.0938031599F,
                                                         0.186392576F, -0.0887660384F};
};

struct TailForF32 {  // 7e-7
  static constexpr float kSlope = 0.31F;
  static constexpr std::array<float, 8> kCoefficients = {
      0.123655528F,   0.124079108F, 0.10766197F,   0.110446386F,
      -0.0154989809F, 0.155676857F, -0.141938746F, 0.0359178968F};
};

// Replaces each x with f(x) * up. A negative x's weight holds a tiny exponential, which is applied
// as two square roots, one to each factor, so that it does not vanish where the product would not.
template <ActivationParams::Function kFunction, class T, size_t kCount>
HWY_INLINE void Activate(FloatVector (&x)[kCount], const FloatVector (&up)[kCount]) {
  using enum ActivationParams::Function;
  const Floats d;
  const auto one = hn::Set(d, 1);
  FloatVector root[kCount];
  for (size_t i = 0; i < kCount; ++i) {
    if constexpr (kFunction == kSilu) {
      root[i] = hn::Mul(hn::Abs(x[i]), hn::Set(d, -0.5F));
    } else if constexpr (kFunction == kGeluTanh) {
      constexpr double kGain = -std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
      root[i] = hn::Mul(hn::Abs(x[i]), hn::MulAdd(hn::Mul(x[i], x[i]),
                                                  hn::Set(d, static_cast<float>(kGain * 0.044715)),
                                                  hn::Set(d, static_cast<float>(kGain))));
    } else {
      root[i] = hn::Mul(hn::Mul(x[i], hn::Set(d, -0.25F)), x[i]);
    }
  }
  ExpOfNonPositive<ExpFor<T>>(d, root);
  for (size_t i = 0; i < kCount; ++i) {
    const auto negative = hn::Lt(x[i], hn::Zero(d));
    const auto other = hn::MaskedMulOr(up[i], negative, up[i], root[i]);
    if constexpr (kFunction == kGelu) {
      using Tail = std::conditional_t<sizeof(T) == 2, TailFor16Bits, TailForF32>;
      const auto t = hn::Div(one, hn::MulAdd(hn::Abs(x[i]), hn::Set(d, Tail::kSlope), one));
      auto series = hn::Set(d, Tail::kCoefficients.back());
      HWY_UNROLL(8)
      for (size_t term = Tail::kCoefficients.size() - 1; term > 0; --term) {
        series = hn::MulAdd(series, t, hn::Set(d, Tail::kCoefficients[term - 1]));
      }
      const auto part = hn::Mul(hn::Mul(t, root[i]), series);
      x[i] = hn::Mul(
          hn::Mul(x[i], hn::IfThenElse(negative, part, hn::NegMulAdd(part, root[i], one))), other);
    } else {
      const auto scaled = hn::MaskedMulOr(x[i], negative, x[i], root[i]);
      x[i] = hn::Mul(hn::Div(scaled, hn::MulAdd(root[i], root[i], one)), other);
    }
  }
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
