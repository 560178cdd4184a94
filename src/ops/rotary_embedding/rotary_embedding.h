#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "core/rows.h"

namespace ferrule {

struct RotaryParams {
  enum Role : uint8_t { kQuery, kKey, kPositions, kRoles };

  struct Heads {
    std::byte* data;  // The first rotated element of the first head.
    int64_t count;    // 0 for an absent key.
    int64_t head_stride;
    int64_t stride;  // Within a head.
  };

  struct Table {
    std::byte* data;
    DType dtype;
    int64_t rows;
    int64_t row_stride;
    int64_t stride;
  };

  Rows<kRoles> tokens;
  Heads heads[2];  // Indexed by kQuery and kKey.
  DType dtype;
  const void* positions;  // The back end checks their range, since only it can read them.
  DType positions_dtype;
  Table table;
  int64_t width;  // How many elements of a head turn. Even.
  bool is_neox;
  bool inverse;
};

}  // namespace ferrule
