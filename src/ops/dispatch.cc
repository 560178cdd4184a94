#include "ops/dispatch.h"

#include "backends/cpu/kernels.h"
#include "backends/modules.h"

namespace ferrule {

Context ReadContext(const ferrule_context* context) {
  const Context result = context == nullptr ? Context{} : ReadSized("context", context);
  if (result.threads < 0) {
    Refuse(FERRULE_INVALID_ARGUMENT, "context.threads is ", result.threads, ", expected 0 or more");
  }
  return result;
}

void RefuseMissingKernel(const Context& context) {
  Refuse(FERRULE_UNSUPPORTED, "the ", BackendName(context.backend),
         " back end does not have this operator");
}

const Backend& FindBackend(const Context& context) {
  return context.backend == FERRULE_BACKEND_CPU ? cpu::kBackend : LoadModule(context.backend);
}

}  // namespace ferrule
