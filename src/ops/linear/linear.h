#pragma once

#include <cstdint>

#include "core/rows.h"

namespace ferrule {

struct LinearParams {
  enum Role : uint8_t { kX, kOut, kRoles };

  Operand x;
  Operand out;
  Rows<kRoles> rows;
  Operand weight;  // A row of it makes a column of the result.
  int64_t weight_row_stride;
  Operand bias;
  int64_t columns;
  int64_t depth;  // May be 0.
};

}  // namespace ferrule
