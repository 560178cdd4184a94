// Which kernel runs, and where it splits its sums, never depends on the threads.
#include "backends/cpu/kernel.h"
#include "backends/cpu/parallel.h"
#include "ops/linear/linear.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/linear/cpu.cc"
#include <hwy/foreach_target.h>

#include "ops/linear/cpu_few_rows-inl.h"
#include "ops/linear/cpu_many_rows-inl.h"
#include "ops/linear/cpu_transposed-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

void Linear(const Context& context, const LinearParams& params) {
  const auto run = [&](const auto& kernel) HWY_ATTR {
    Team(context, kernel.job()).Run([&](Worker& worker) HWY_ATTR { kernel.Work(worker); });
  };
  WithDataType(params.x.dtype, [&]<class T>(T) HWY_ATTR {
    if (TransposedWeight<T>::Suits(params)) return run(TransposedWeight<T>(context, params));
    if (!HasDenseColumns(params) && FewRows<T>::Suits(params)) return run(FewRows<T>(params));
    run(ManyRows<T>(context, params));
  });
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_CPU_KERNEL(Linear, LinearParams)
#endif
