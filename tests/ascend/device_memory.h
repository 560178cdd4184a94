// A caller's side of the double: device memory, and a context that lends it as scratch.
#pragma once

#include <memory>
#include <vector>

#include "double/controls.h"
#include "double/vendor.h"
#include "ferrule/ferrule.h"

// Frees what it gave when it goes.
class DeviceMemory {
 public:
  // Null if that fails.
  char* Allocate(size_t bytes) {
    void* memory = nullptr;
    if (aclrtMalloc(&memory, bytes, ACL_MEM_MALLOC_HUGE_FIRST) != ACL_SUCCESS) {
      aclGetRecentErrMsg();
      return nullptr;
    }
    return static_cast<char*>(owned_.emplace_back(memory, aclrtFree).get());
  }

  char* Upload(const void* host, size_t bytes, size_t misalignment = 0) {
    char* device = Allocate(misalignment + bytes + (bytes == 0)) + misalignment;
    aclrtMemcpy(device, bytes, host, bytes, ACL_MEMCPY_HOST_TO_DEVICE);
    return device;
  }

  void LendTo(ferrule_context& context) {
    context.user_data = this;
    context.allocate_scratch = [](void* self, size_t bytes) -> void* {
      return static_cast<DeviceMemory*>(self)->Allocate(bytes);
    };
  }

 private:
  std::vector<std::unique_ptr<void, decltype(&aclrtFree)>> owned_;
};

inline void Download(void* host, const void* device, size_t bytes) {
  aclrtMemcpy(host, bytes, device, bytes, ACL_MEMCPY_DEVICE_TO_HOST);
}
