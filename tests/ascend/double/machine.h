// The double's two devices: their memory, streams and errors. It serves one thread at a time.
#pragma once

#include <functional>
#include <stdexcept>

#include "controls.h"
#include "vendor.h"

namespace acl_double {

inline constexpr int32_t kBadParameter = 161002;

struct Failure : std::runtime_error {
  Failure(int32_t code, const char* rule) : std::runtime_error(rule), status(code) {}

  int32_t status;
};

inline void Require(bool condition, const char* rule) {
  if (!condition) throw Failure{kBadParameter, rule};
}

// The body of every vendor function that can fail: counts it, and keeps a Failure's message.
int32_t Attempt(const char* function, const std::function<void()>& body);

Tally& tally();

// Where the double keeps these bytes of device memory. They must lie in one live allocation.
std::byte* Backing(const void* device, size_t bytes);

// Work runs only when its stream, on the current device, is synchronised.
void Enqueue(aclrtStream stream, std::function<void()> work);

}  // namespace acl_double
