// How a call reports a bad index without the host waiting for it. The vendor's operators cannot
// store to host memory, so the stream copies the flag to the device, sets it and copies it back.
#pragma once

#include <cstdint>

#include "backends/ascend/plan.h"

namespace ferrule::ascend {

// What a call sets the flag to. Of calls that are queued together, the last bad one is reported.
enum class BadIndex : uint8_t { kPosition = 1, kSlot, kBlock, kSampledRow };

// Raises the device's copy of the flag if any of `is_bad`, a dense tensor, is true.
void RaiseIndexFlag(Plan& plan, BadIndex kind, const Tensor& is_bad);

// Copies it back, if the plan has one.
void ReturnIndexFlag(Plan& plan);

// Refuses the call if the flag is raised, and lowers it.
void ReportIndexFlag(const Context& context);

}  // namespace ferrule::ascend
