// Each row's random number, and integer arithmetic with it.
#pragma once

#include "backends/ascend/plan.h"
#include "ops/sample/sample.h"

namespace ferrule::ascend {

// A fraction from 0 to 1 is an int64, in which this stands for 1.
inline constexpr int64_t kWhole = int64_t{1} << 62;

// A setting that is a tensor, as dense [rows, 1].
Tensor RowSettings(Plan& plan, const SampleParams& params, SampleParams::Role role,
                   const char* name, aclDataType dtype);

// The fraction that SampleParams::Draw takes of each row's total, as [rows, 1].
Tensor Draws(Plan& plan, const SampleParams& params);

// total * fraction, rounded down by less than 3. The whole of a total is exact.
Tensor Share(Plan& plan, const Tensor& total, const Tensor& fraction);

}  // namespace ferrule::ascend
