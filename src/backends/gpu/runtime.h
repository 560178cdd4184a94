// The host's side of a call: errors, the current device, scratch and launches. Nothing here waits.
#pragma once

#include <algorithm>
#include <cstddef>

#include "backends/gpu/vendor.h"
#include "core/backend.h"

namespace ferrule::gpu {

// Refuses, in the vendor's words, unless `status` is success. `doing` reads "to launch a kernel".
void Check(Status status, const char* doing);

int32_t CountDevices();

// Makes the context's device the current one while it lives.
class DeviceScope {
 public:
  explicit DeviceScope(const Context& context);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int previous_ = 0;
  bool changed_ = false;
};

// Device memory for the kernels that are launched while it lives. Null for no bytes.
class Scratch {
 public:
  Scratch(const Context& context, int64_t bytes);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  template <class T>
  T* As() const {
    return static_cast<T*>(memory_);
  }

 private:
  const Context& context_;
  void* memory_ = nullptr;
};

// What a kernel has unless it says otherwise. A kernel is a struct of its parameters, with
//   __device__ void operator()(int64_t block, Shared& shared) const
struct KernelDefaults {
  static constexpr int kMostThreads = 256;
  struct Shared {};
};

// Takes any number of blocks: more than the vendor allows become several launches.
template <class Kernel>
void Launch(const Context& context, const Grid& grid, const Kernel& kernel) {
  const int64_t most = Vendor::kMostBlocks / grid.cluster_blocks * grid.cluster_blocks;
  for (int64_t first = 0; first < grid.blocks; first += most) {
    const Grid part = {std::min(most, grid.blocks - first), grid.threads, grid.cluster_blocks};
    Check(Vendor::Launch(static_cast<Stream>(context.stream), part, kernel, first),
          "to launch a kernel");
  }
}

// For kernels whose threads work alone: a grid of at least `count` threads, and a thread's number.
inline Grid GridOfThreads(int64_t count) {
  constexpr int kThreads = KernelDefaults::kMostThreads;
  return {(count + kThreads - 1) / kThreads, kThreads};
}

template <class Kernel>
void LaunchThreads(const Context& context, const Kernel& kernel) {
  Launch(context, GridOfThreads(kernel.threads()), kernel);
}

FERRULE_DEVICE int64_t ThreadInGrid(int64_t block) {
  return block * KernelDefaults::kMostThreads + threadIdx.x;
}

}  // namespace ferrule::gpu
