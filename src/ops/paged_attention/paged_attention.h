#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "core/paged_cache.h"

namespace ferrule {

struct AttentionParams {
  static constexpr int64_t kMostHeadSize = 256;
  static constexpr int64_t kMostTokens = int64_t{1} << 30;  // So that distances fit in 32 bits.

  // [tokens, heads, dim]
  struct Heads {
    FERRULE_HOST_DEVICE int64_t Offset(int64_t token, int64_t head) const {
      return token * token_stride + head * head_stride;
    }

    std::byte* data;
    int64_t token_stride;
    int64_t head_stride;
    int64_t stride;
  };

  // The back end checks their range, since only it can read them.
  struct Indices {
    FERRULE_HOST_DEVICE int64_t At(int64_t row, int64_t column = 0) const {
      return LoadIndex(data, dtype, row * row_stride + column * stride);
    }

    const void* data;
    DType dtype;
    int64_t row_stride;
    int64_t stride;
  };

  // The longest sequence that the block table can describe.
  int64_t MostLength() const {
    return std::min(std::min(table_width, kMostTokens) * std::min(block_size, kMostTokens),
                    kMostTokens);
  }

  // The first of a sequence's query tokens.
  FERRULE_HOST_DEVICE int64_t Start(int64_t sequence) const {
    return starts.data == nullptr ? sequence : starts.At(sequence);
  }

  // A query sees the keys from FirstKey up to EndKey, if that is after it.
  FERRULE_HOST_DEVICE int64_t FirstKey(int64_t position) const {
    return position >= window ? position - window + 1 : 0;
  }
  FERRULE_HOST_DEVICE int64_t EndKey(int64_t position, int64_t length) const {
    return causal ? position + 1 : length;
  }

  Heads query;
  Heads out;
  Heads lse;  // f32, or null.
  DType dtype;
  PagedCache keys;
  PagedCache values;
  DType cache_dtype;  // `dtype`, or the fp8 type that the bytes stand for.
  int64_t tokens;
  int64_t heads;
  int64_t sequences;
  int64_t blocks;
  int64_t block_size;
  Indices block_table;
  int64_t table_width;
  Indices lengths;
  Indices starts;  // Null for one token a sequence.
  float scale;
  bool causal;
  int64_t window;  // kMostTokens for none.
  float softcap;   // 0 for none.
  const float* slopes;
  int64_t slope_stride;
};

}  // namespace ferrule
