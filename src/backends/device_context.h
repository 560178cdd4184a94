// The checks of a context that every device back end makes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/backend.h"
#include "core/error.h"

namespace ferrule {

inline void RequireDevice(const Context& context, int32_t count) {
  if (context.device < 0 || context.device >= count) {
    Refuse(FERRULE_INVALID_ARGUMENT, "context.device is ", context.device, ", expected 0 to ",
           count - 1);
  }
}

// From the context's callback, which must not be null.
inline void* BorrowScratch(const Context& context, size_t bytes) {
  void* memory = context.allocate_scratch(context.user_data, bytes);
  if (memory == nullptr) {
    Refuse(FERRULE_OUT_OF_MEMORY, "context.allocate_scratch gave null, expected ", bytes, " bytes");
  }
  if (reinterpret_cast<uintptr_t>(memory) % 64 != 0) {
    Refuse(FERRULE_INVALID_ARGUMENT, "context.allocate_scratch gave address ", memory,
           ", expected a multiple of 64");
  }
  return memory;
}

}  // namespace ferrule
