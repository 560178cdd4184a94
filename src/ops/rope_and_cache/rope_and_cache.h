#pragma once

#include "ops/reshape_and_cache_flash/reshape_and_cache_flash.h"
#include "ops/rotary_embedding/rotary_embedding.h"

namespace ferrule {

struct RopeAndCacheParams {
  RotaryParams rotary;
  CacheWriteParams write;  // Its tokens are the first of rotary's.
};

}  // namespace ferrule
