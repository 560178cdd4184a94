// The function table that libferrule loads.
#include <acl/acl.h>

#include "backends/ascend/index_flag.h"
#include "backends/ascend/runtime.h"
#include "backends/listed_kernel.h"

namespace ferrule::ascend {
namespace {

void Synchronize(const Context& context) {
  const DeviceScope scope(context);
  Check(aclrtSynchronizeDevice(), "aclrtSynchronizeDevice");
  ReportIndexFlag(context);
}

}  // namespace
}  // namespace ferrule::ascend

const ferrule::Backend* ferrule_backend_table() {
  using namespace ferrule::ascend;
  static const ferrule::Backend table = {CountDevices, Synchronize, ferrule::ListedKernel::Find};
  return &table;
}
