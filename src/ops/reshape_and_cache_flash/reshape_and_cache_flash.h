#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "core/fp8.h"
#include "core/paged_cache.h"

namespace ferrule {

struct CacheWriteParams {
  using Place = PagedCache::Place;

  // The keys or the values.
  struct Side : PagedCache {
    std::byte* source;
    int64_t token_stride;
    int64_t source_head_stride;
    int64_t source_stride;
  };

  Side sides[2];
  DType dtype;
  bool quantize;
  Fp8Format format;
  int64_t tokens;
  const void* slots;  // The back end checks their range, since only it can read them.
  DType slots_dtype;
  int64_t slots_stride;
  int64_t blocks;
  int64_t block_size;

  FERRULE_HOST_DEVICE int64_t Slot(int64_t token) const {
    return LoadIndex(slots, slots_dtype, token * slots_stride);
  }

  Place PlaceOf(int64_t slot) const { return {slot / block_size, slot % block_size}; }
};

}  // namespace ferrule
