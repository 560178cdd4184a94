// rotary_embedding's checks, which rope_and_cache shares.
#pragma once

#include "core/view.h"
#include "ops/rotary_embedding/rotary_embedding.h"

namespace ferrule {

struct RotaryStyle {
  int64_t head_size;
  bool is_neox;
  int64_t rope_dim_offset = 0;
  bool inverse = false;
};

RotaryParams DescribeRotary(const View& positions, const View& query, const View& key,
                            const View& table, const RotaryStyle& style);

}  // namespace ferrule
