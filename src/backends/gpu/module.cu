// The function table that libferrule loads.
#include "backends/gpu/index_flag.h"
#include "backends/gpu/kernels.h"
#include "backends/gpu/runtime.h"

namespace ferrule::gpu {
namespace {

template <auto kLaunch, class Params>
void OnDevice(const Context& context, const Params& params) {
  const DeviceScope scope(context);
  IndexFlag(context).Report();
  kLaunch(context, params);
}

void Synchronize(const Context& context) {
  const DeviceScope scope(context);
  Check(FERRULE_GPU_API(DeviceSynchronize)(), "to finish its work");
  IndexFlag(context).Report();
}

}  // namespace
}  // namespace ferrule::gpu

const ferrule::Backend* ferrule_backend_table() {
  using namespace ferrule::gpu;
  static const ferrule::Backend table = {CountDevices,
                                         Synchronize,
                                         OnDevice<Softmax>,
                                         OnDevice<SoftmaxBackward>,
                                         OnDevice<Norm>,
                                         OnDevice<NormBackward>,
                                         OnDevice<RotaryEmbedding>,
                                         OnDevice<ReshapeAndCacheFlash>, OnDevice<Norm>, OnDevice<Activation>, OnDevice<Linear>, OnDevice<RopeAndCache>, OnDevice<PagedAttention>, OnDevice<Sample>};
  return &table;
}
