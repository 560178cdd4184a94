// What a back end offers: one kernel an operator, each taking parameters that are already checked.
#pragma once

#include "ferrule/ferrule.h"

namespace ferrule {

using Context = ferrule_context;

struct SoftmaxParams;
struct RotaryParams;
struct CacheWriteParams;

template <class Params>
using Kernel = void (*)(const Context&, const Params&);

struct Backend {
  Kernel<SoftmaxParams> softmax;
  Kernel<RotaryParams> rotary_embedding;
  Kernel<CacheWriteParams> reshape_and_cache_flash;
};

}  // namespace ferrule
