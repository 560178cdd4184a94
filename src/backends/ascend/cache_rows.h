// The vendor's scatter and gather would copy a strided cache whole. So the memory that a cache
// spans is shown to them as dense rows, of a length that divides every stride, and each slot
// becomes as many rows as it needs.
#pragma once

#include "backends/ascend/plan.h"
#include "core/paged_cache.h"

namespace ferrule::ascend {

// [blocks, block_size, heads, dim]
Tensor CacheArgument(const char* name, const PagedCache& cache, DType dtype, int64_t blocks,
                     int64_t block_size);

// [rows, length], with the longest rows that will do.
Tensor CacheRows(const Tensor& cache);

// The rows of each slot, in the order of a dense [slots, heads, dim]. For a dense cache this is
// `slots` itself, and otherwise it has three axes, of which the first is the slots.
Tensor RowNumbers(Plan& plan, const Tensor& cache, const Tensor& slots);

}  // namespace ferrule::ascend
