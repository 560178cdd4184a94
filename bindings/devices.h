// Which back end serves a DLPack device, and which GPUs this process has given work to.
#pragma once

#include <dlpack/dlpack.h>

#include <compare>
#include <cstdint>
#include <string>

#include "errors.h"

namespace ferrule::python {

struct Device {
  int32_t backend = FERRULE_BACKEND_CPU;
  int32_t index = 0;

  bool is_gpu() const { return backend != FERRULE_BACKEND_CPU; }  // NPUs too.
  bool is_npu() const { return backend == FERRULE_BACKEND_ASCEND; }
  auto operator<=>(const Device&) const = default;
};

// Refuses a kind of device that Ferrule has no back end for.
Device FromDlpack(DLDevice device, Name name, nb::handle array);

// As users write it: cpu, cuda:0, npu:0.
std::string Spell(Device device);

// A context for the device. From then on, Synchronize waits for it.
ferrule_context UseDevice(Device device);

void Synchronize();

}  // namespace ferrule::python
