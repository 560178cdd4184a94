#pragma once

#include <cstdint>

#include "core/portable.h"
#include "ferrule/ferrule.h"

namespace ferrule {

using DType = ferrule_dtype;

FERRULE_HOST_DEVICE constexpr int64_t SizeOf(DType dtype) {
  switch (dtype) {
    case FERRULE_F64:
    case FERRULE_I64:
      return 8;
    case FERRULE_F32:
    case FERRULE_I32:
      return 4;
    case FERRULE_F16:
    case FERRULE_BF16:
      return 2;
    default:
      return 1;
  }
}

// Index types are a branch at the load, not a template parameter, which keeps builds short.
FERRULE_HOST_DEVICE inline int64_t LoadIndex(const void* data, DType dtype, int64_t offset) {
  return dtype == FERRULE_I64 ? static_cast<const int64_t*>(data)[offset]
                              : static_cast<const int32_t*>(data)[offset];
}

}  // namespace ferrule
