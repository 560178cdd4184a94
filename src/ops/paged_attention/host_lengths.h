// For the back ends that have seq_lens and cu_seqlens_q on the host.
#pragma once

#include "core/error.h"
#include "ops/paged_attention/paged_attention.h"

namespace ferrule {

// A sequence with no query may have any length.
inline void CheckLengths(const AttentionParams& params) {
  if (params.Start(0) != 0)
    Refuse(FERRULE_INVALID_INDEX, "cu_seqlens_q starts at ", params.Start(0), ", expected 0");
  for (int64_t i = 1; i <= params.sequences; ++i) {
    if (params.Start(i) < params.Start(i - 1) || params.Start(i) > params.tokens) {
      Refuse(FERRULE_INVALID_INDEX, "cu_seqlens_q has ", params.Start(i), " at ", i, ", expected ",
             params.Start(i - 1), " to query's ", params.tokens, " tokens");
    }
  }
  for (int64_t i = 0; i < params.sequences; ++i) {
    const int64_t length = params.Start(i + 1) > params.Start(i) ? params.lengths.At(i) : 0;
    if (length < 0 || length > params.MostLength()) {
      Refuse(FERRULE_INVALID_INDEX, "seq_lens has ", length, " for sequence ", i,
             ", expected 0 to 2^30, and no more than block_table's ", params.table_width,
             " blocks of ", params.block_size, " hold");
    }
  }
}

}  // namespace ferrule
