#pragma once

#include "backends/ascend/plan.h"
#include "ops/rotary_embedding/rotary_embedding.h"

namespace ferrule::ascend {

// Returns a vector that is true for each token that it skips.
Tensor Rotate(Plan& plan, const RotaryParams& params);

}  // namespace ferrule::ascend
