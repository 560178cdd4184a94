// The function table that libferrule loads.
#include "backends/gpu/index_flag.h"
#include "backends/gpu/runtime.h"
#include "backends/listed_kernel.h"

namespace ferrule::gpu {
namespace {

void Synchronize(const Context& context) {
  const DeviceScope scope(context);
  Check(FERRULE_GPU_API(DeviceSynchronize)(), "to finish its work");
  IndexFlag(context).Report();
}

}  // namespace
}  // namespace ferrule::gpu

const ferrule::Backend* ferrule_backend_table() {
  using namespace ferrule::gpu;
  static const ferrule::Backend table = {CountDevices, Synchronize, ferrule::ListedKernel::Find};
  return &table;
}
