// The formulas of softmax's gradient, whichever way the vectors run.
#if defined(FERRULE_SOFTMAX_BACKWARD_CPU_TERMS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_SOFTMAX_BACKWARD_CPU_TERMS_INL_H_
#undef FERRULE_SOFTMAX_BACKWARD_CPU_TERMS_INL_H_
#else
#define FERRULE_SOFTMAX_BACKWARD_CPU_TERMS_INL_H_
#endif

#include <type_traits>

#include "backends/cpu/exp-inl.h"
#include "ops/softmax/cpu_plan.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

template <class T>
using LaneFor = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T, Variant kVariant>
struct GradientTerms {
  static constexpr bool kLogarithm = kVariant == Variant::kLogarithm;

  // An element's term in its row's sum.
  template <class V>
  static HWY_INLINE V Of(V y, V g) {
    return kLogarithm ? g : hn::Mul(y, g);
  }

  template <class V>
  static HWY_INLINE V Add(V y, V g, V sum) {
    return kLogarithm ? hn::Add(g, sum) : hn::MulAdd(y, g, sum);
  }

  template <class V>
  static HWY_INLINE V Dx(V y, V g, V sum) {
    if constexpr (kLogarithm) {
      return hn::NegMulAdd(ExpOfNonPositive<ExpFor<T>>(hn::DFromV<V>(), y), sum, g);
    } else {
      return hn::Mul(y, hn::Sub(g, sum));
    }
  }
};

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
