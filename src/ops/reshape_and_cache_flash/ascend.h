#pragma once

#include <optional>

#include "backends/ascend/plan.h"
#include "ops/reshape_and_cache_flash/reshape_and_cache_flash.h"

namespace ferrule::ascend {

// Also skips the tokens for which `skipped`, a vector, is true.
void WriteCache(Plan& plan, const CacheWriteParams& params, const std::optional<Tensor>& skipped);

}  // namespace ferrule::ascend
