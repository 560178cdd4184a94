#include "backends/cpu/kernel.h"
#include "ops/rotary_embedding/rotary_embedding.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/rotary_embedding/cpu.cc"
#include <hwy/foreach_target.h>

#include "ops/rotary_embedding/cpu_rotator-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

void RotaryEmbedding(const Context& context, const RotaryParams& params) {
  CheckPositions(params);
  const Rotator rotator(params);
  Team(context, rotator.job()).Run([&](Worker& worker) HWY_ATTR {
    worker.ForEachItem([&](int64_t index) HWY_ATTR {
      rotator.RotateGroup(rotator.group(index), worker.scratch());
    });
  });
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_CPU_KERNEL(RotaryEmbedding, RotaryParams)
#endif
