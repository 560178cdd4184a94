// How an operator offers its route on Ascend: a constant of this type names what plans it.
#pragma once

#include "backends/ascend/index_flag.h"
#include "backends/ascend/plan.h"
#include "backends/ascend/runtime.h"
#include "backends/listed_kernel.h"

namespace ferrule::ascend {

template <class Params, void (*kDescribe)(Plan&, const Params&)>
struct Offered : ListedKernel {
  Offered() noexcept : ListedKernel(typeid(Params), OnDevice) {}

  static void OnDevice(const Context& context, const void* params) {
    const DeviceScope scope(context);
    ReportIndexFlag(context);
    Plan plan(context);
    kDescribe(plan, *static_cast<const Params*>(params));
    ReturnIndexFlag(plan);
    plan.Launch();
  }
};

}  // namespace ferrule::ascend
