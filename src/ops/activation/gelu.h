// The constants of gelu's two forms.
#pragma once

#include <type_traits>

#include "core/portable.h"

namespace ferrule {

// The tanh form's weight is the logistic function of 2 x (kGeluLinear + kGeluCubic x^2).
inline constexpr float kGeluLinear = 0.7978845608028654;  // sqrt(2 / pi)
inline constexpr float kGeluCubic = 0.7978845608028654 * 0.044715;

// The normal distribution's tail past a is exp(-a^2 / 2) t (c[0] + c[1] t + ...), for
// t = 1 / (1 + kSlope a). Fitted for relative error, for a up to 20, and exactly 1/2 at 0.
struct TailFor16Bits {  // 5.2e-5
  static constexpr float kSlope = 0.38F;
  static constexpr int kTerms = 5;

  FERRULE_HOST_DEVICE static constexpr float Coefficient(int term) {
    constexpr float kAll[kTerms] = {0.15127492F, 0.157295361F, 0.0938031599F, 0.186392576F,
                                    -0.0887660384F};
    return kAll[term];
  }
};

struct TailForF32 {  // 7e-7
  static constexpr float kSlope = 0.31F;
  static constexpr int kTerms = 8;

  FERRULE_HOST_DEVICE static constexpr float Coefficient(int term) {
    constexpr float kAll[kTerms] = {0.123655528F,   0.124079108F, 0.10766197F,   0.110446386F,
                                    -0.0154989809F, 0.155676857F, -0.141938746F, 0.0359178968F};
    return kAll[term];
  }
};

template <class T>
using NormalTail = std::conditional_t<sizeof(T) == 2, TailFor16Bits, TailForF32>;

}  // namespace ferrule
