// Each element type as Ferrule, NumPy and DLPack know it. NumPy and PyTorch share the names.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>

#include "ferrule/ferrule.h"

namespace ferrule::python {

struct ElementType {
  const char* name;
  ferrule_dtype dtype;
  uint8_t bits;
  char numpy_kind;  // Zero for ml_dtypes' types.
  uint8_t dlpack_code;
};

inline constexpr ElementType kElementTypes[] = {
    {"float32", FERRULE_F32, 32, 'f', kDLFloat},
    {"float16", FERRULE_F16, 16, 'f', kDLFloat},
    {"bfloat16", FERRULE_BF16, 16, 0, kDLBfloat},
    {"float64", FERRULE_F64, 64, 'f', kDLFloat},
    {"int32", FERRULE_I32, 32, 'i', kDLInt},
    {"int64", FERRULE_I64, 64, 'i', kDLInt},
    {"uint8", FERRULE_U8, 8, 'u', kDLUInt},
    {"float8_e4m3fn", FERRULE_FP8_E4M3, 8, 0, kDLFloat8_e4m3fn},
    {"float8_e5m2", FERRULE_FP8_E5M2, 8, 0, kDLFloat8_e5m2},
    {"bool", FERRULE_BOOL, 8, 'b', kDLBool},
};

inline const ElementType& FindElementType(int32_t dtype) {
  return kElementTypes[dtype - FERRULE_F32];
}

}  // namespace ferrule::python
