// What a back end offers: one kernel an operator, each taking parameters that are already checked.
#pragma once

#include "ferrule/ferrule.h"

namespace ferrule {

using Context = ferrule_context;

struct SoftmaxParams;
struct SoftmaxBackwardParams;
struct NormParams;
struct NormBackwardParams;
struct RotaryParams;
struct CacheWriteParams;
struct ActivationParams;
struct LinearParams;
struct RopeAndCacheParams;
struct AttentionParams;
struct SampleParams;

[[noreturn]] void RefuseMissingKernel(const Context& context);

// One that a back end leaves out is null, and calling it gives "unsupported".
template <class Params>
class Kernel {
 public:
  using Function = void (*)(const Context&, const Params&);

  constexpr Kernel() = default;
  constexpr Kernel(Function function) : function_(function) {}

  void operator()(const Context& context, const Params& params) const {
    if (function_ == nullptr) RefuseMissingKernel(context);
    function_(context, params);
  }

 private:
  Function function_ = nullptr;
};

struct Backend {
  int32_t (*count_devices)();  // Refuses, with the reason, rather than return 0.
  void (*synchronize)(const Context&);
  Kernel<SoftmaxParams> softmax;
  Kernel<SoftmaxBackwardParams> softmax_backward;
  Kernel<NormParams> norm;
  Kernel<NormBackwardParams> norm_backward;
  Kernel<RotaryParams> rotary_embedding;
  Kernel<CacheWriteParams> reshape_and_cache_flash;
  Kernel<NormParams> fused_add_rms_norm;
  Kernel<ActivationParams> activation;
  Kernel<LinearParams> linear;
  Kernel<RopeAndCacheParams> rope_and_cache;
  Kernel<AttentionParams> paged_attention;
  Kernel<SampleParams> sample;
};

}  // namespace ferrule

// All that a device back end's module exports.
extern "C" FERRULE_API const ferrule::Backend* ferrule_backend_table();
