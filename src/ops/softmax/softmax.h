// The softmax family is one kernel, which these parameters steer.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dropout.h"
#include "core/dtype.h"
#include "core/rows.h"

namespace ferrule {

struct SoftmaxParams {
  enum Role : uint8_t { kInput, kMask, kBias, kOut, kProbabilities, kRoles };

  Operand operands[kRoles];
  // Numbered in row-major order, unless `plain`.
  Rows<kRoles> rows;
  int64_t length;
  // No mask or dropout: a row's result does not depend on its number.
  bool plain;
  bool logarithm;  // Only if plain.
  // For causal softmax, the rows in each matrix. Otherwise 0.
  int64_t queries;
  // Whether a row that is all -inf gives zeros rather than NaN.
  bool zero_masked_rows;
  Dropout dropout;

  // How many leading columns a causal row sees. Zero or less means none.
  FERRULE_HOST_DEVICE int64_t VisibleColumns(int64_t query) const {
    return length - queries + query + 1;
  }
};

}  // namespace ferrule
