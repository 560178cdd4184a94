#include "backends/gpu/blas.h"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "core/error.h"

namespace ferrule::gpu {
namespace {

constexpr uintptr_t kWorkspaceAlignment = 256;

void* Required(void* found) {
  if (found != nullptr) return found;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread.
  Refuse(FERRULE_UNSUPPORTED, "the vendor's BLAS does not load: ", dlerror());
}

}  // namespace

BlasLibrary::BlasLibrary(const std::string& file)
    : library_(Required(dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL))) {}

void* BlasLibrary::Symbol(const std::string& name) const {
  return Required(dlsym(library_, name.c_str()));
}

void BlasLibrary::Check(const std::string& function, int status) {
  if (status != 0) Refuse(FERRULE_INTERNAL_ERROR, function, " failed with status ", status);
}

// Threads share a device's handle, so that a call on any of them prepares for a graph's capture.
struct Blas::Handle {
  std::mutex mutex;
  decltype(Vendor::OpenBlas()) vendor = Vendor::OpenBlas();
};

Blas::Handle& Blas::HandleOf(int32_t device) {
  static std::mutex mutex;
  static auto& handles = *new std::map<int32_t, Handle>;  // The driver may go first at exit.
  const std::scoped_lock lock(mutex);
  return handles[device];
}

// The handle's own workspace would be shared by streams, and allocated inside a graph.
Blas::Blas(const Context& context)
    : context_(context),
      handle_(HandleOf(context.device)),
      workspace_(context, Vendor::kBlasWorkspaceBytes + kWorkspaceAlignment) {}

void Blas::Multiply(const Gemm& gemm) const {
  auto* workspace = workspace_.As<std::byte>();
  workspace += -reinterpret_cast<uintptr_t>(workspace) % kWorkspaceAlignment;
  const std::scoped_lock lock(handle_.mutex);
  handle_.vendor.Multiply(context_.stream, workspace, Vendor::kBlasWorkspaceBytes, gemm);
}

}  // namespace ferrule::gpu
