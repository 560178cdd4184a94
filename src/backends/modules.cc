#include "backends/modules.h"

#include <dlfcn.h>

#include <atomic>
#include <climits>
#include <cstdlib>
#include <filesystem>
#include <iterator>
#include <string>

#include "core/error.h"

namespace ferrule {
namespace {

constexpr const char* kNames[] = {"cpu", "cuda", "metax", "hip", "ascend"};

// The name carries the version, since the parameter structs are no stable ABI.
std::filesystem::path ModulePath(int32_t backend) {
  const std::string file = std::string("libferrule_") + kNames[backend] + "-" FERRULE_VERSION ".so";
  const char* folder = secure_getenv("FERRULE_BACKEND_PATH");
  if (folder != nullptr && *folder != '\0') return std::filesystem::path(folder) / file;
  char origin[PATH_MAX];  // Unlike the library's own name, this is absolute.
  Dl_info library;
  dladdr(static_cast<const void*>(kNames), &library);
  dlinfo(dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD), RTLD_DI_ORIGIN, origin);
  return std::filesystem::path(origin) / "ferrule" / file;
}

const Backend* Open(int32_t backend) {
  const std::filesystem::path path = ModulePath(backend);
  if (!std::filesystem::exists(path)) {
    Refuse(FERRULE_UNSUPPORTED, "Ferrule was built without its ", kNames[backend],
           " back end: install it again where that vendor's toolkit is found");
  }
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* table = module == nullptr ? nullptr : dlsym(module, "ferrule_backend_table");
  if (table == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread.
    Refuse(FERRULE_UNSUPPORTED, "the ", kNames[backend], " back end does not load: ", dlerror());
  }
  return reinterpret_cast<decltype(&ferrule_backend_table)>(table)();
}

}  // namespace

const char* BackendName(int32_t backend) {
  return backend >= 0 && backend < std::ssize(kNames) ? kNames[backend] : nullptr;
}

bool HasModule(int32_t backend) {
  return BackendName(backend) != nullptr && std::filesystem::exists(ModulePath(backend));
}

const Backend& LoadModule(int32_t backend) {
  if (BackendName(backend) == nullptr) {
    Refuse(FERRULE_UNSUPPORTED, "context.backend is ", backend, ", expected a ferrule_backend");
  }
  static std::atomic<const Backend*> loaded[std::size(kNames)];
  if (loaded[backend] == nullptr) loaded[backend] = Open(backend);
  return *loaded[backend];
}

}  // namespace ferrule
