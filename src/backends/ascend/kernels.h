// What plans each operator's launches. Each is defined in its operator's folder.
#pragma once

#include "backends/ascend/plan.h"
#include "core/backend.h"

namespace ferrule::ascend {

void Softmax(Plan& plan, const SoftmaxParams& params);
void SoftmaxBackward(Plan& plan, const SoftmaxBackwardParams& params);
void Norm(Plan& plan, const NormParams& params);
void NormBackward(Plan& plan, const NormBackwardParams& params);
void RotaryEmbedding(Plan& plan, const RotaryParams& params);
void ReshapeAndCacheFlash(Plan& plan, const CacheWriteParams& params);
void FusedAddRmsNorm(Plan& plan, const NormParams& params);
void Activation(Plan& plan, const ActivationParams& params);
void Linear(Plan& plan, const LinearParams& params);
void RopeAndCache(Plan& plan, const RopeAndCacheParams& params);
void PagedAttention(Plan& plan, const AttentionParams& params);
void Sample(Plan& plan, const SampleParams& params);

}  // namespace ferrule::ascend
