// The vendor's errors, and the current device.
#pragma once

#include <cstdint>
#include <optional>

#include "core/backend.h"

namespace ferrule::ascend {

// Refuses, in the vendor's words, unless `function` gave a status of 0 or a handle.
void Check(int32_t status, const char* function);
void CheckHandle(const void* handle, const char* function);

int32_t CountDevices();

// Makes the context's device the current one while it lives. A thread that had none keeps it.
class DeviceScope {
 public:
  explicit DeviceScope(const Context& context);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  std::optional<int32_t> previous_;
};

}  // namespace ferrule::ascend
