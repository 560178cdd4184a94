// The exponential of values at or below zero, no more exact than the output type needs.
#if defined(FERRULE_CPU_EXP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_EXP_INL_H_
#undef FERRULE_CPU_EXP_INL_H_
#else
#define FERRULE_CPU_EXP_INL_H_
#endif

#include <array>
#include <numbers>

#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// Each holds the c of 2^f = 1 + c[0] f + c[1] f^2 + ... on [-1/2, 1/2], fitted for relative error.
// The constant term is fixed, so that exp(0) is exactly 1.
struct ExpFor16Bits {  // 1.0e-4
  using Lane = float;
  static constexpr std::array<float, 3> kCoefficients = {0.693282902F, 0.242210954F, 0.0550089329F};
};

struct ExpForSquaredF16 {  // 2.8e-6
  using Lane = float;
  static constexpr std::array<float, 4> kCoefficients = {0.693124175F, 0.240240991F, 0.0559064336F,
                                                         0.00958285388F};
};

struct ExpForF32 {  // 1.1e-7
  using Lane = float;
  static constexpr std::array<float, 5> kCoefficients = {0.693147004F, 0.240222424F, 0.0555073358F,
                                                         0.00967151299F, 0.00132647273F};
};

struct ExpForF64 {  // 2.0e-17
  using Lane = double;
  static constexpr std::array<double, 11> kCoefficients = {
      0.6931471805599453,     0.24022650695910097,   0.0555041086648216,    0.009618129107606888,
      0.0013333558146416936,  0.0001540353044173605, 1.525273382983612e-05, 1.321544258792169e-06,
      1.0178062445845774e-07, 7.072585949269223e-09, 4.4549605981865186e-10};
};

template <class T>
using ExpFor = std::conditional_t<sizeof(T) == 2, ExpFor16Bits,
                                  std::conditional_t<sizeof(T) == 4, ExpForF32, ExpForF64>>;

// max(floor, v), and NaN where v is.
template <class V>
HWY_INLINE V AtLeast(V floor, V v) {
#if HWY_ARCH_X86
  return hn::Max(floor, v);  // x86 returns the second operand if either is NaN.
#else
  return hn::IfThenElse(hn::Lt(v, floor), floor, v);
#endif
}

// e^x for x <= 0, in place. NaN stays NaN; -inf, and results well below the normal range, give
// exactly 0. Each step is taken on all the vectors in turn, to hide its latency.
template <class Precision, class D, size_t kCount>
HWY_INLINE void ExpOfNonPositive(D d, hn::Vec<D> (&x)[kCount]) {
  using T = hn::TFromD<D>;
  constexpr int kMantissaBits = hwy::MantissaBits<T>();
  constexpr auto kBias = static_cast<T>(hwy::MaxExponentField<T>() >> 1);
  constexpr auto& kC = Precision::kCoefficients;
  // Adding this rounds to an integer n, and leaves the exponent field of 2^n in the lowest bits.
  const auto rounder = hn::Set(d, static_cast<T>(uint64_t{3} << (kMantissaBits - 1)) + kBias);
  const auto log2e = hn::Set(d, std::numbers::log2e_v<T>);

  hn::Vec<D> rounded[kCount];
  hn::Vec<D> series[kCount];
  for (size_t i = 0; i < kCount; ++i) {
    x[i] = AtLeast(hn::Set(d, -kBias * std::numbers::ln2_v<T>), x[i]);
    rounded[i] = hn::MulAdd(x[i], log2e, rounder);
    series[i] = hn::Set(d, kC.back());
  }
  for (size_t i = 0; i < kCount; ++i) x[i] = hn::MulAdd(x[i], log2e, hn::Sub(rounder, rounded[i]));
  HWY_UNROLL(16)
  for (size_t term = kC.size() - 1; term > 0; --term) {
    for (size_t i = 0; i < kCount; ++i)
      series[i] = hn::MulAdd(series[i], x[i], hn::Set(d, kC[term - 1]));
  }
  for (size_t i = 0; i < kCount; ++i) {
    const auto bits = hn::BitCast(hn::RebindToUnsigned<D>(), rounded[i]);
    const auto power = hn::BitCast(d, hn::ShiftLeft<kMantissaBits>(bits));
    x[i] = hn::MulAdd(series[i], hn::Mul(x[i], power), power);
  }
}

template <class Precision, class D>
HWY_INLINE hn::Vec<D> ExpOfNonPositive(D d, hn::Vec<D> x) {
  hn::Vec<D> one[1] = {x};
  ExpOfNonPositive<Precision>(d, one);
  return one[0];
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
