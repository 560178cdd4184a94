// Tokens are ranked by logit and then by index. Each has an integer weight, so sums are exact in
// any order. A row's one Philox draw picks a point on its kept weights, laid out by index.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/philox.h"
#include "core/rows.h"

namespace ferrule {

struct SampleParams {
  enum Role : uint8_t { kOut, kLogits, kTemperature, kTopK, kTopP, kSeed, kOffset, kRoles };

  static constexpr int kWeightBits = 40;  // The likeliest token's weight is 2^40.
  static constexpr int64_t kMostTokens = int64_t{1} << 23;

  // A row's settings.
  struct Settings {
    double temperature;
    int64_t top_k;
    double top_p;
    uint64_t seed;
    uint64_t offset;
  };

  // A point below `total`. A row with a seed of its own draws the same wherever it stands.
  FERRULE_HOST_DEVICE uint64_t Draw(const Settings& settings, int64_t row, uint64_t total) const {
    const philox::Block block =
        philox::Generate(settings.seed, settings.offset, has_own_seeds ? 0 : row);
    const uint64_t bits = uint64_t{block.words[1]} << 32 | block.words[0];
    return static_cast<uint64_t>(static_cast<__uint128_t>(bits) * total >> 64);
  }

  Operand operands[kRoles];
  Rows<kRoles> rows;
  int64_t vocabulary;
  Settings given;  // For each setting that has no tensor.
  bool has_own_seeds;
};

// Refuses settings that are out of range. A back end calls it for those that only it can read.
void CheckSettings(const SampleParams::Settings& settings);

}  // namespace ferrule
