#include "backends/ascend/runtime.h"

#include <acl/acl.h>

#include "backends/device_context.h"
#include "core/error.h"

namespace ferrule::ascend {
namespace {

constexpr int32_t kOutOfMemory = 207001;

// Reading the message also clears it, so that it is not taken for a later failure's.
const char* TakeMessage() {
  const char* message = aclGetRecentErrMsg();
  return message != nullptr ? message : "CANN gave no reason";
}

}  // namespace

void Check(int32_t status, const char* function) {
  if (status == ACL_SUCCESS) return;
  Refuse(status == kOutOfMemory ? FERRULE_OUT_OF_MEMORY : FERRULE_INTERNAL_ERROR, function,
         " failed with status ", status, ": ", TakeMessage());
}

void CheckHandle(const void* handle, const char* function) {
  if (handle == nullptr) Refuse(FERRULE_INTERNAL_ERROR, function, " failed: ", TakeMessage());
}

int32_t CountDevices() {
  uint32_t count = 0;
  const aclError status = aclrtGetDeviceCount(&count);
  if (status != ACL_SUCCESS || count == 0) {
    Refuse(FERRULE_UNSUPPORTED, "found no NPU with a working driver (",
           status != ACL_SUCCESS ? TakeMessage() : "none is visible", ")");
  }
  return static_cast<int32_t>(count);
}

DeviceScope::DeviceScope(const Context& context) {
  static const int32_t count = CountDevices();
  RequireDevice(context, count);
  int32_t current = 0;
  const bool has_device = aclrtGetDevice(&current) == ACL_SUCCESS;
  if (!has_device) TakeMessage();
  if (has_device && current == context.device) return;
  Check(aclrtSetDevice(static_cast<int32_t>(context.device)), "aclrtSetDevice");
  if (has_device) previous_ = current;
}

DeviceScope::~DeviceScope() {
  if (previous_) static_cast<void>(aclrtSetDevice(*previous_));
}

}  // namespace ferrule::ascend
