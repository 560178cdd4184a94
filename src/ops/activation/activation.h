// The activations are one kernel: out = f(gate), times `up` if there is one.
#pragma once

#include <cstdint>

#include "core/rows.h"

namespace ferrule {

struct ActivationParams {
  enum Role : uint8_t { kOut, kGate, kUp, kRoles };
  enum class Function : uint8_t { kSilu, kGelu, kGeluTanh };

  Operand operands[kRoles];
  Rows<kRoles> rows;  // Axes that continue the last are folded into it.
  int64_t length;
  Function function;
};

}  // namespace ferrule
