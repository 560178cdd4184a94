// The keys or the values of a paged cache.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.h"

namespace ferrule {

// Strides are in elements.
struct PagedCache {
  struct Place {
    int64_t block;
    int64_t offset;
  };

  FERRULE_HOST_DEVICE float Scale(int64_t head) const {
    return scales == nullptr ? scale : scales[head * scale_stride];
  }

  FERRULE_HOST_DEVICE int64_t Offset(Place place) const {
    return place.block * block_stride + place.offset * slot_stride;
  }

  int64_t heads;
  int64_t dim;
  std::byte* cache;
  int64_t block_stride;
  int64_t slot_stride;
  int64_t cache_head_stride;
  int64_t cache_stride;
  const float* scales;
  int64_t scale_stride;
  float scale;  // For every head, if `scales` is null.
};

}  // namespace ferrule
