// How an operator offers its GPU kernels: a constant of this type names what launches them.
#pragma once

#include "backends/gpu/index_flag.h"
#include "backends/gpu/runtime.h"
#include "backends/listed_kernel.h"

namespace ferrule::gpu {

template <class Params, void (*kLaunch)(const Context&, const Params&)>
struct Offered : ListedKernel {
  Offered() noexcept : ListedKernel(typeid(Params), OnDevice) {}

  static void OnDevice(const Context& context, const void* params) {
    const DeviceScope scope(context);
    IndexFlag(context).Report();
    kLaunch(context, *static_cast<const Params*>(params));
  }
};

}  // namespace ferrule::gpu
