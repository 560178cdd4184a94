// How a call reports a bad index without the host waiting for it. The vendor's operators cannot
// store to host memory, so the stream copies the flag to the device, adds to it and copies it back.
#pragma once

#include <cstdint>

#include "backends/ascend/plan.h"

namespace ferrule::ascend {

// What a call adds to the flag. Calls that are queued together add up.
enum class BadIndex : int32_t { kPosition = 1, kSlot = 1 << 20 };

// Raises the flag if any of `is_bad`, a vector, is true.
void RaiseIndexFlag(Plan& plan, BadIndex kind, const Tensor& is_bad);

// Refuses the call if the flag is raised, and lowers it.
void ReportIndexFlag(const Context& context);

}  // namespace ferrule::ascend
