// The copy limit: how fast the operators' threads can move bytes while doing nothing else.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/backend.h"

namespace ferrule::cpu {

void BenchmarkCopy(const Context& context, std::byte* to, const std::byte* from, int64_t bytes,
                   bool streaming);

}  // namespace ferrule::cpu
