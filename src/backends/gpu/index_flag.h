// How a kernel reports a bad index without the host waiting for it: one word of pinned memory,
// which the same caller's next call reads.
#pragma once

#include <cstdint>

#include "backends/gpu/vendor.h"
#include "core/backend.h"
#include "core/portable.h"

namespace ferrule::gpu {

class IndexFlag {
 public:
  enum Kind : uint8_t { kPosition = 1, kSlot, kStart, kLength, kBlock, kSettings, kLogits };

  // The context's flag, or else the calling thread's.
  explicit IndexFlag(const Context& context);

  // One store, so that of several at once the host sees one whole.
  FERRULE_DEVICE void Raise(Kind kind, int64_t index) const {
    *word_ = Clamp(index, -kLargest, kLargest) * kKinds + kind;
  }

  // Refuses the call if the flag is raised, and lowers it.
  void Report() const;

 private:
  static constexpr int64_t kKinds = 16;
  static constexpr int64_t kLargest = int64_t{1} << 58;

  volatile int64_t* word_;
};

}  // namespace ferrule::gpu
