// The limits that benchmarks show: memory traffic and arithmetic alone, on the operators' threads.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/backend.h"
#include "core/dtype.h"

namespace ferrule::cpu {

// With a null `to` it only reads.
void BenchmarkCopy(const Context& context, std::byte* to, const std::byte* from, int64_t bytes,
                   bool streaming);
void BenchmarkArithmetic(const Context& context, DType dtype, int64_t count);

}  // namespace ferrule::cpu
