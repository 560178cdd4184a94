// Each activation is x times a weight from 0 to 1, which keeps its digits however small it is.
#if defined(FERRULE_ACTIVATION_CPU_FUNCTIONS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_ACTIVATION_CPU_FUNCTIONS_INL_H_
#undef FERRULE_ACTIVATION_CPU_FUNCTIONS_INL_H_
#else
#define FERRULE_ACTIVATION_CPU_FUNCTIONS_INL_H_
#endif

#include "backends/cpu/exp-inl.h"
#include "ops/activation/activation.h"
#include "ops/activation/gelu.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

template <class T>
using ExpForRoots =
    std::conditional_t<std::is_same_v<T, BF16>, ExpFor16Bits,
                       std::conditional_t<std::is_same_v<T, F16>, ExpForSquaredF16, ExpForF32>>;

template <class T>
HWY_INLINE FloatVector Reciprocal(FloatVector v) {
  // AVX-512's estimate has 14 bits.
  if (sizeof(T) == 2 && HWY_TARGET <= HWY_AVX3) return hn::ApproximateReciprocal(v);
  return hn::Div(hn::Set(Floats(), 1), v);
}

// Replaces each x with f(x) * up. A negative x's weight holds a tiny exponential, which is applied
// as two square roots, one to each factor, so that it does not vanish where the product would not.
template <ActivationParams::Function kFunction, class T, bool kGated, size_t kCount>
HWY_INLINE void Activate(FloatVector (&x)[kCount], const FloatVector (&up)[kCount]) {
  using enum ActivationParams::Function;
  using Tail = NormalTail<T>;
  const Floats d;
  const auto one = hn::Set(d, 1);
  const auto each = [](const auto& step) FERRULE_INLINE {
    HWY_UNROLL(8)
    for (size_t i = 0; i < kCount; ++i) step(i);
  };
  FloatVector root[kCount];
  FloatVector weight[kCount];  // Less the roots, where x is negative.
  if constexpr (kFunction == kSilu) {
    each([&](size_t i) FERRULE_INLINE { root[i] = hn::Mul(hn::Abs(x[i]), hn::Set(d, -0.5F)); });
  } else if constexpr (kFunction == kGeluTanh) {
    const auto linear = hn::Set(d, -kGeluLinear);
    const auto cubic = hn::Set(d, -kGeluCubic);
    each([&](size_t i) FERRULE_INLINE {
      root[i] = hn::Mul(hn::Abs(x[i]), hn::MulAdd(hn::Mul(x[i], x[i]), cubic, linear));
    });
  } else {
    FloatVector t[kCount];
    each([&](size_t i) FERRULE_INLINE {
      t[i] = Reciprocal<T>(hn::MulAdd(hn::Abs(x[i]), hn::Set(d, Tail::kSlope), one));
      weight[i] = hn::Set(d, Tail::Coefficient(Tail::kTerms - 1));
      root[i] = hn::Mul(hn::Mul(x[i], hn::Set(d, -0.25F)), x[i]);
    });
    HWY_UNROLL(8)
    for (int term = Tail::kTerms - 1; term > 0; --term) {
      each([&](size_t i) FERRULE_INLINE {
        weight[i] = hn::MulAdd(weight[i], t[i], hn::Set(d, Tail::Coefficient(term - 1)));
      });
    }
    each([&](size_t i) FERRULE_INLINE { weight[i] = hn::Mul(weight[i], t[i]); });
  }
  ExpOfNonPositive<ExpForRoots<T>>(d, root);
  each([&](size_t i) FERRULE_INLINE {
    if constexpr (kFunction == kGelu) {
      weight[i] = hn::Mul(weight[i], root[i]);
    } else {
      weight[i] = Reciprocal<T>(hn::MulAdd(root[i], root[i], one));
    }
  });
  each([&](size_t i) FERRULE_INLINE {
    const auto negative = hn::Lt(x[i], hn::Zero(d));
    const auto rooted = [&](FloatVector v)
                            FERRULE_INLINE { return hn::MaskedMulOr(v, negative, v, root[i]); };
    const auto factor = kFunction == kGelu ? hn::IfThenElse(negative, weight[i],
                                                            hn::NegMulAdd(weight[i], root[i], one))
                                           : rooted(weight[i]);
    const auto product = hn::Mul(x[i], factor);
    x[i] = kGated ? hn::Mul(product, rooted(up[i])) : rooted(product);
  });
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
