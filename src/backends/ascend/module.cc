// The function table that libferrule loads.
#include <acl/acl.h>

#include "backends/ascend/index_flag.h"
#include "backends/ascend/kernels.h"
#include "backends/ascend/runtime.h"

namespace ferrule::ascend {
namespace {

template <auto kDescribe, class Params>
void OnDevice(const Context& context, const Params& params) {
  const DeviceScope scope(context);
  ReportIndexFlag(context);
  Plan plan(context);
  kDescribe(plan, params);
  ReturnIndexFlag(plan);
  plan.Launch();
}

void Synchronize(const Context& context) {
  const DeviceScope scope(context);
  Check(aclrtSynchronizeDevice(), "aclrtSynchronizeDevice");
  ReportIndexFlag(context);
}

}  // namespace
}  // namespace ferrule::ascend

const ferrule::Backend* ferrule_backend_table() {
  using namespace ferrule::ascend;
  static const ferrule::Backend table = {.count_devices = CountDevices,
                                         .synchronize = Synchronize,
                                         .softmax = OnDevice<Softmax>,
                                         .softmax_backward = OnDevice<SoftmaxBackward>,
                                         .norm = OnDevice<Norm>,
                                         .norm_backward = OnDevice<NormBackward>,
                                         .rotary_embedding = OnDevice<RotaryEmbedding>,
                                         .reshape_and_cache_flash = OnDevice<ReshapeAndCacheFlash>,
                                         .fused_add_rms_norm = OnDevice<FusedAddRmsNorm>,
                                         .activation = OnDevice<Activation>,
                                         .linear = OnDevice<Linear>,
                                         .rope_and_cache = OnDevice<RopeAndCache>,
                                         .paged_attention = OnDevice<PagedAttention>,
                                         .sample = OnDevice<Sample>};
  return &table;
}
