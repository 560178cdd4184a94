// The mask of core/dropout.h, a fragment at a time.
#pragma once

#include <cstdint>

#include "backends/gpu/fragment.h"
#include "core/dropout.h"

namespace ferrule::gpu {

// Which elements are kept, of the packs whose row-major indices start at first, first + step, ...
// Both are multiples of kWidth, so a pack's draws lie in one Philox block.
template <int kPacks, int kWidth>
FERRULE_DEVICE Mask KeptElements(const Dropout& dropout, uint64_t first, int step) {
  constexpr int kDraws = Dropout::kDrawsPerBlock;
  static_assert(kDraws % kWidth == 0);
  const uint64_t seed = dropout.seed.Read();
  const uint64_t offset = dropout.offset.Read();
  Mask kept = 0;
  bool tied = false;
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    const uint64_t index = first + pack * step;
    const philox::Block block = philox::Generate(seed, offset, index / kDraws);
    const int skipped = static_cast<int>(index) & (kDraws - kWidth);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const uint32_t draw = block.Draw16(skipped | i);
      if (draw > dropout.ShortThreshold()) kept |= Mask{1} << (pack * kWidth + i);
      tied |= draw == dropout.ShortThreshold();
    }
  }
  if (!tied) return kept;

  // One draw in 65,536 comes here, so this is written to be small.
#pragma unroll 1
  for (int i = 0; i < kPacks * kWidth; ++i) {
    const uint64_t index = first + i / kWidth * step + i % kWidth;
    const uint32_t draw = philox::Generate(seed, offset, index / kDraws).Draw16(index % kDraws);
    if (dropout.Keeps(index, draw)) kept |= Mask{1} << i;
  }
  return kept;
}

}  // namespace ferrule::gpu
