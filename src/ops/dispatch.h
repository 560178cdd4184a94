// The way from a C entry point to a kernel.
#pragma once

#include <algorithm>
#include <cstring>

#include "core/backend.h"
#include "core/error.h"

namespace ferrule {

// Reads a struct from a caller built against any version of the header. Fields that the caller
// lacks are zero; fields that this library lacks must be.
template <class Struct>
Struct ReadSized(const char* name, const Struct* given) {
  if (given == nullptr) Refuse(FERRULE_INVALID_ARGUMENT, name, " is null, expected a struct");
  constexpr size_t kLargestPlausible = 4096;
  size_t size = 0;
  std::memcpy(&size, given, sizeof size);
  if (size == sizeof(Struct)) return *given;
  if (size <= sizeof size || size > kLargestPlausible || size % alignof(Struct) != 0) {
    Refuse(FERRULE_INVALID_ARGUMENT, name, ".struct_size is ", size, ", expected ", sizeof(Struct));
  }
  const auto* bytes = reinterpret_cast<const char*>(given);
  const size_t known = std::min(size, sizeof(Struct));
  if (std::any_of(bytes + known, bytes + size, [](char byte) { return byte != 0; })) {
    Refuse(FERRULE_UNSUPPORTED, name, " sets fields that Ferrule ", ferrule_version(),
           " does not have");
  }
  Struct result{};
  std::memcpy(&result, bytes, known);
  return result;
}

Context ReadContext(const ferrule_context* context);
const Backend& FindBackend(const Context& context);

void RunOnDevice(const Context& context, const std::type_info& type, const void* params);

template <class Params>
void RunOnBackend(const Context& context, const Params& params) {
  if (context.backend == FERRULE_BACKEND_CPU) return cpu::RunKernel(context, params);
  RunOnDevice(context, typeid(Params), &params);
}

// The body of every operator's C entry point. `run` checks the arguments and calls one kernel.
template <class Args>
ferrule_status Dispatch(const char* name, const ferrule_context* given, const Args* args,
                        void (*run)(const Context&, const Args&)) noexcept {
  return Guard(name, [&] {
    const Context context = ReadContext(given);
    FindBackend(context);  // One that is missing is refused even if there is no work.
    run(context, ReadSized("args", args));
  });
}

}  // namespace ferrule
