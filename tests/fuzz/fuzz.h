#pragma once

#include <cstdint>
#include <span>

#include "ferrule/ferrule.h"

// Makes the call that the bytes describe, and returns whether it was accepted. Aborts unless it
// gives what it gives on contiguous copies, or is refused cleanly.
bool TryCall(std::span<const uint8_t> bytes, const ferrule_context& context);
