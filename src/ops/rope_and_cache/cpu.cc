// Each few tokens go to the cache while their rotated keys are still at hand.
#include <algorithm>

#include "backends/cpu/kernel.h"
#include "ops/rope_and_cache/rope_and_cache.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/rope_and_cache/cpu.cc"
#include <hwy/foreach_target.h>

#include "ops/reshape_and_cache_flash/cpu_writer-inl.h"
#include "ops/rotary_embedding/cpu_rotator-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

void RopeAndCache(const Context& context, const RopeAndCacheParams& params) {
  CheckPositions(params.rotary);
  CheckSlots(params.write);
  const Rotator rotator(params.rotary);
  const CacheWriter writer(params.write);
  Job job = rotator.job();
  job.item_cost += writer.job().item_cost * rotator.group(0).rows;
  job.worker_bytes = std::max(job.worker_bytes, writer.job().worker_bytes);
  Team(context, job).Run([&](Worker& worker) HWY_ATTR {
    worker.ForEachItem([&](int64_t item) HWY_ATTR {
      const Rotator::Group group = rotator.group(item);
      rotator.RotateGroup(group, worker.scratch());
      const int64_t end = std::min(group.first_row + group.rows, params.write.tokens);
      writer.Write(group.first_row, end, worker.scratch());
    });
    writer.Finish();
  });
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_CPU_KERNEL(RopeAndCache, RopeAndCacheParams)
#endif
