// What tests can ask of the double, beyond the vendor's interface.
#pragma once

#include <cstddef>
#include <cstdint>

struct Tally {
  int64_t calls;  // That can fail.
  int64_t launches;
  int64_t waits;   // Synchronisations, and copies that block.
  int64_t copies;  // Between the host's own memory and the device.
  int64_t copied_bytes;
  int64_t uploads;  // Copies to the device through the runtime's buffer.
  int64_t allocated_bytes;
  int64_t handles;     // Made, less destroyed. A reset leaves this.
  const char* failed;  // The function that failed on purpose, or null.
};

#pragma GCC visibility push(default)
extern "C" {

// Starts a new tally, in which the call of this number, from 1, will fail. 0 fails none.
void acl_double_reset(int64_t failing_call);
Tally acl_double_tally();

// Lets host memory, such as a PyTorch tensor's, pass for the device's. aclrtFree ends that.
void acl_double_adopt(void* memory, size_t bytes);

}  // extern "C"
#pragma GCC visibility pop
