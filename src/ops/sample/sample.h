// Tokens are ranked by logit and then by index. Each has an integer weight, so sums are exact in
// any order. A row's one Philox draw picks a point on its kept weights, laid out by index.
#pragma once

#include <cfloat>
#include <cmath>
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
    FERRULE_HOST_DEVICE bool TemperatureIsValid() const {
      return temperature >= 0 && temperature <= DBL_MAX;
    }
    FERRULE_HOST_DEVICE bool TopKIsValid() const { return top_k >= -1; }
    FERRULE_HOST_DEVICE bool TopPIsValid() const { return top_p > 0 && top_p <= 1; }

    // What a logit's distance from the largest is multiplied by.
    FERRULE_HOST_DEVICE float Gain() const {
      return static_cast<float>(Clamp<double>(1 / temperature, FLT_MIN, FLT_MAX));
    }

    // How much weight top-p keeps, at least.
    FERRULE_HOST_DEVICE uint64_t ShareOf(uint64_t total) const {
      return Clamp<uint64_t>(static_cast<uint64_t>(ceil(top_p * static_cast<double>(total))), 0, total);
    }

    double temperature;
    int64_t top_k;
    double top_p;
    uint64_t seed;
    uint64_t offset;
  };

  // `read_real(operand, offset)` gives an element of any floating type.
  template <class ReadReal>
  FERRULE_HOST_DEVICE Settings SettingsAt(const int64_t* offsets, const ReadReal& read_real) const {
    const auto real = [&](Role role, double number) {
      return operands[role].data == nullptr ? number : read_real(operands[role], offsets[role]);
    };
    const auto integer = [&](Role role, auto number) -> decltype(number) {
      const Operand& operand = operands[role];
      if (operand.data == nullptr) return number;
      return LoadIndex(operand.data, operand.dtype, offsets[role]);
    };
    return {real(kTemperature, given.temperature), integer(kTopK, given.top_k),
            real(kTopP, given.top_p), integer(kSeed, given.seed), integer(kOffset, given.offset)};
  }

  // A point below `total`. A row with a seed of its own draws the same wherever it stands.
  FERRULE_HOST_DEVICE uint64_t Draw(const Settings& settings, int64_t row, uint64_t total) const {
    const philox::Block block =
        philox::Generate(settings.seed, settings.offset, has_own_seeds ? 0 : row);
    const uint64_t bits = uint64_t{block.words[1]} << 32 | block.words[0];
    return HighHalfOfProduct(bits, total);
  }

  Operand operands[kRoles];
  Rows<kRoles> rows;
  int64_t vocabulary;
  Settings given;  // For each setting that has no tensor.
  bool has_own_seeds;
  bool fresh;  // Whether each replay of a graph needs another seed than the one given.
};

// Refuses settings that are out of range. A back end calls it for those that only it can read.
void CheckSettings(const SampleParams::Settings& settings);

}  // namespace ferrule
