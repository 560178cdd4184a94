// What a back end offers: kernels, each taking parameters that are already checked. The type of
// the parameters names the kernel, so no list of operators stands anywhere.
#pragma once

#include <typeinfo>

#include "ferrule/ferrule.h"

namespace ferrule {

using Context = ferrule_context;

struct Backend {
  using Kernel = void (*)(const Context&, const void* params);

  int32_t (*count_devices)();  // Refuses, with the reason, rather than return 0.
  void (*synchronize)(const Context&);
  Kernel (*find_kernel)(const std::type_info& params);  // Null if it has none.
};

namespace cpu {

// Each operator's cpu.cc defines its own, with FERRULE_CPU_KERNEL.
template <class Params>
void RunKernel(const Context& context, const Params& params);

}  // namespace cpu
}  // namespace ferrule

// All that a device back end's module exports.
extern "C" FERRULE_API const ferrule::Backend* ferrule_backend_table();
