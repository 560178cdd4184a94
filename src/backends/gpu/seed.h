#pragma once

#include <cstdint>

#include "backends/gpu/runtime.h"

namespace ferrule::gpu {

// Makes the device change a fresh seed, since a graph repeats whatever the host chose.
class ReplaySafeSeed {
 public:
  ReplaySafeSeed(const Context& context, bool fresh, uint64_t from_host);

  // Where kernels find the seed. Null unless it is fresh.
  int64_t* address() const { return seed_.As<int64_t>(); }

 private:
  Scratch seed_;
};

}  // namespace ferrule::gpu
