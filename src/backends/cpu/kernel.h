// How an operator offers its CPU kernel.
#pragma once

#include "core/backend.h"

// Under HWY_ONCE, and outside any namespace. `Name` is the function that each SIMD target has.
#define FERRULE_CPU_KERNEL(Name, Params)                         \
  namespace ferrule::cpu {                                       \
  HWY_EXPORT(Name);                                              \
  template <>                                                    \
  void RunKernel(const Context& context, const Params& params) { \
    HWY_DYNAMIC_DISPATCH(Name)(context, params);                 \
  }                                                              \
  }
