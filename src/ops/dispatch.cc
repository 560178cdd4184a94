#include "ops/dispatch.h"

#include "backends/modules.h"

namespace ferrule {

Context ReadContext(const ferrule_context* context) {
  const Context result = context == nullptr ? Context{} : ReadSized("context", context);
  if (result.threads < 0) {
    Refuse(FERRULE_INVALID_ARGUMENT, "context.threads is ", result.threads, ", expected 0 or more");
  }
  return result;
}

const Backend& FindBackend(const Context& context) {
  static constexpr Backend kCpu = {[] { return 1; }, [](const Context&) {}};
  return context.backend == FERRULE_BACKEND_CPU ? kCpu : LoadModule(context.backend);
}

void RunOnDevice(const Context& context, const std::type_info& type, const void* params) {
  const Backend::Kernel kernel = LoadModule(context.backend).find_kernel(type);
  if (kernel == nullptr) {
    Refuse(FERRULE_UNSUPPORTED, "the ", BackendName(context.backend),
           " back end does not have this operator");
  }
  kernel(context, params);
}

}  // namespace ferrule
