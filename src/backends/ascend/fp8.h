// Ascend's cores have no fp8, so a cache holds its codes as int8, and arithmetic converts them.
#pragma once

#include "backends/ascend/plan.h"
#include "core/fp8.h"
#include "core/paged_cache.h"

namespace ferrule::ascend {

// Both take and give [rows, heads, dim]. `scale_name` is the argument that has the cache's scales.

// x / scale, rounded to nearest even and saturating, with NaN kept.
Tensor EncodeFp8(Plan& plan, const Tensor& x, const Fp8Format& format, const PagedCache& cache,
                 const char* scale_name);

// Each dense code's value times its scale, in f32.
Tensor DecodeFp8(Plan& plan, const Tensor& codes, const Fp8Format& format, const PagedCache& cache,
                 const char* scale_name);

}  // namespace ferrule::ascend
