#include "backends/device_context.h"
#include "backends/gpu/runtime.h"
#include "core/error.h"

namespace ferrule::gpu {
namespace {

constexpr Status kSuccess = FERRULE_GPU_API(Success);

// The runtime also keeps a failure as its last error, which the next launch would take for its own.
const char* Explain(Status status) {
  static_cast<void>(FERRULE_GPU_API(GetLastError)());
  return FERRULE_GPU_API(GetErrorString)(status);
}

}  // namespace

void Check(Status status, const char* doing) {
  if (status == kSuccess) return;
  const bool no_memory = status == FERRULE_GPU_API(ErrorMemoryAllocation);
  Refuse(no_memory ? FERRULE_OUT_OF_MEMORY : FERRULE_INTERNAL_ERROR, "the GPU failed ", doing, ": ",
         Explain(status));
}

int32_t CountDevices() {
  int count = 0;
  const Status status = FERRULE_GPU_API(GetDeviceCount)(&count);
  if (status != kSuccess || count == 0) {
    Refuse(FERRULE_UNSUPPORTED, "found no GPU with a working driver (",
           status != kSuccess ? Explain(status) : "none is visible", ")");
  }
  return count;
}

DeviceScope::DeviceScope(const Context& context) {
  static const int32_t count = CountDevices();
  RequireDevice(context, count);
  Check(FERRULE_GPU_API(GetDevice)(&previous_), "to name the current device");
  if (previous_ == context.device) return;
  Check(FERRULE_GPU_API(SetDevice)(static_cast<int>(context.device)), "to change device");
  changed_ = true;
}

DeviceScope::~DeviceScope() {
  if (changed_) static_cast<void>(FERRULE_GPU_API(SetDevice)(previous_));
}

Scratch::Scratch(const Context& context, int64_t bytes) : context_(context) {
  if (bytes == 0) return;
  if (context.allocate_scratch == nullptr) {
    Check(FERRULE_GPU_API(MallocAsync)(&memory_, bytes, static_cast<Stream>(context.stream)),
          "to allocate scratch");
  } else {
    memory_ = BorrowScratch(context, bytes);
  }
}

Scratch::~Scratch() {
  if (memory_ == nullptr || context_.allocate_scratch != nullptr) return;
  static_cast<void>(FERRULE_GPU_API(FreeAsync)(memory_, static_cast<Stream>(context_.stream)));
}

}  // namespace ferrule::gpu
