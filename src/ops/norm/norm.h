// The norms are one kernel, and their gradients another.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "core/rows.h"
#include "core/summed_rows.h"

namespace ferrule {

struct NormParams {
  enum Role : uint8_t { kX, kOut, kGradOut, kRoles };

  Operand operands[kRoles];
  Operand weight;
  Operand bias;
  Rows<kRoles> rows;
  int64_t length;
  float share;  // 1 / length.
  double eps;
  bool centres;       // layer_norm subtracts the mean.
  bool adds = false;  // fused_add_rms_norm first adds kOut, its x, to kX, its residual.
};

struct NormBackwardParams {
  using Sums = SummedRows<NormParams::kRoles>;

  NormParams norm;   // kOut receives x's gradient.
  Sums grad_weight;  // Every row is summed. The two differ only in where they go.
  Sums grad_bias;
};

// What takes a row's x to (x - mean) / sqrt(variance + eps).
struct Normaliser {
  // A power of two that keeps the squares of a row this large from overflowing or vanishing.
  FERRULE_HOST_DEVICE static float ScaleFor(float largest) {
    if (largest > 0x1p40F) return 0x1p-80F;
    return largest < 0x1p-40F ? 0x1p80F : 1;
  }

  // Given the means of d and of d * d, for d = x * scale - centre.
  FERRULE_HOST_DEVICE void Finish(const NormParams& params, float mean, float mean_square) {
    residue = params.centres ? mean : 0;
    const float spread = mean_square - residue * residue;
    const float variance = spread < 0 ? 0 : spread;
    if (scale == 1) {
      gain = 1 / sqrtf(variance + static_cast<float>(params.eps));
    } else {
      gain = static_cast<float>(1 / sqrt(variance + params.eps * scale * scale));
    }
  }

  FERRULE_HOST_DEVICE float operator()(float x) const {
    return (x * scale - centre - residue) * gain;
  }

  float scale;
  float centre;  // The mean in two parts, so that rows far from zero keep their digits.
  float residue;
  float gain;
};

}  // namespace ferrule
