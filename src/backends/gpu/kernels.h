// What launches each operator's kernels. Each is defined in its operator's folder.
#pragma once

#include "core/backend.h"

namespace ferrule::gpu {

void Softmax(const Context& context, const SoftmaxParams& params);
void SoftmaxBackward(const Context& context, const SoftmaxBackwardParams& params);
void Norm(const Context& context, const NormParams& params);
void NormBackward(const Context& context, const NormBackwardParams& params);
void RotaryEmbedding(const Context& context, const RotaryParams& params);
void ReshapeAndCacheFlash(const Context& context, const CacheWriteParams& params);
void Activation(const Context& context, const ActivationParams& params);
void Linear(const Context& context, const LinearParams& params);
void RopeAndCache(const Context& context, const RopeAndCacheParams& params);
void PagedAttention(const Context& context, const AttentionParams& params);
void Sample(const Context& context, const SampleParams& params);

}  // namespace ferrule::gpu
