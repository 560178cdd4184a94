#include "devices.h"

#include <set>

namespace ferrule::python {
namespace {

// The GIL guards it.
std::set<Device>& UsedDevices() {
  static std::set<Device> devices;
  return devices;
}

ferrule_context ContextFor(Device device) {
  return {
      .struct_size = sizeof(ferrule_context), .backend = device.backend, .device = device.index};
}

// MetaX's PyTorch calls its GPUs CUDA devices, so only the build can tell the two apart.
int32_t BackendForCuda() {
  static const bool metax = ferrule_has_backend(FERRULE_BACKEND_METAX) != 0;
  return metax ? FERRULE_BACKEND_METAX : FERRULE_BACKEND_CUDA;
}

}  // namespace

Device FromDlpack(DLDevice device, Name name, nb::handle array) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:  // Pinned memory is ordinary host memory.
    case kDLROCMHost:
      return {};
    case kDLCUDA:
    case kDLCUDAManaged:
      return {BackendForCuda(), device.device_id};
    case kDLROCM:
      return {FERRULE_BACKEND_HIP, device.device_id};
    default:
      break;
  }
  const std::string place =
      Attribute(array, "device", "type " + std::to_string(device.device_type));
  // DLPack has one number for all of PyTorch's plug-ins, so only the name shows torch_npu's.
  if (device.device_type == kDLExtDev && place.starts_with("npu:")) {
    return {FERRULE_BACKEND_ASCEND, device.device_id};
  }
  Refuse(FERRULE_UNSUPPORTED, name,
         "is on device " + place +
             ", expected the CPU, an NVIDIA, MetaX or AMD GPU, or an Ascend NPU");
}

std::string Spell(Device device) {
  if (!device.is_gpu()) return "cpu";
  return std::string(device.is_npu() ? "npu:" : "cuda:") + std::to_string(device.index);
}

ferrule_context UseDevice(Device device) {
  if (!UsedDevices().contains(device)) {
    int32_t count = 0;
    // One that does not work is left out, and the call that follows says why.
    ferrule_device_count(device.backend, &count);
    if (device.index >= 0 && device.index < count) UsedDevices().insert(device);
  }
  return ContextFor(device);
}

void Synchronize() {
  const std::set<Device> devices = UsedDevices();
  ferrule_status first_failure = FERRULE_OK;
  std::string message;
  {
    const nb::gil_scoped_release released;
    for (const Device device : devices) {
      const ferrule_context context = ContextFor(device);
      const ferrule_status status = ferrule_synchronize(&context);
      if (status == FERRULE_OK || first_failure != FERRULE_OK) continue;
      first_failure = status;
      message = ferrule_last_error();
    }
  }
  if (first_failure != FERRULE_OK) Raise(first_failure, message);
}

}  // namespace ferrule::python
