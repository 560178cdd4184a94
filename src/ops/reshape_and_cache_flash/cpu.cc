#include "backends/cpu/kernel.h"
#include "ops/reshape_and_cache_flash/reshape_and_cache_flash.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/reshape_and_cache_flash/cpu.cc"
#include <hwy/foreach_target.h>

#include "ops/reshape_and_cache_flash/cpu_writer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

void ReshapeAndCacheFlash(const Context& context, const CacheWriteParams& params) {
  CheckSlots(params);
  const CacheWriter writer(params);
  Team(context, writer.job()).Run([&](Worker& worker) HWY_ATTR {
    worker.ForEachRun([&](int64_t begin, int64_t end)
                          HWY_ATTR { writer.Write(begin, end, worker.scratch()); });
    writer.Finish();
  });
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_CPU_KERNEL(ReshapeAndCacheFlash, CacheWriteParams)
#endif
