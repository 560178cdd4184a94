// The C entry points that are not operators.
#include "backends/cpu/pool.h"
#include "backends/cpu/targets.h"
#include "backends/cpu/yardsticks.h"
#include "backends/modules.h"
#include "core/error.h"
#include "ferrule/ferrule.h"
#include "ops/dispatch.h"

namespace cpu = ferrule::cpu;
using ferrule::Guard;

const char* ferrule_version() { return FERRULE_VERSION; }

const char* ferrule_backend_name(int32_t backend) { return ferrule::BackendName(backend); }

int32_t ferrule_has_backend(int32_t backend) {
  bool has = backend == FERRULE_BACKEND_CPU;
  Guard("has_backend", [&] { has = has || ferrule::HasModule(backend); });
  return has;
}

ferrule_status ferrule_device_count(int32_t backend, int32_t* count) {
  return Guard("device_count", [&] {
    if (count == nullptr) {
      ferrule::Refuse(FERRULE_INVALID_ARGUMENT, "count is null, expected where to put it");
    }
    *count = 0;
    *count = ferrule::FindBackend({.backend = backend}).count_devices();
  });
}

ferrule_status ferrule_synchronize(const ferrule_context* context) {
  return Guard("synchronize", [&] {
    const ferrule::Context checked = ferrule::ReadContext(context);
    ferrule::FindBackend(checked).synchronize(checked);
  });
}

int32_t ferrule_num_threads() { return cpu::PoolSize(); }

ferrule_status ferrule_set_num_threads(int32_t count) {
  return Guard("set_num_threads", [&] { cpu::SetPoolSize(count); });
}

const char* ferrule_available_cpu_target(int32_t index) { return cpu::AvailableTarget(index); }

const char* ferrule_cpu_target() { return cpu::CurrentTarget(); }

ferrule_status ferrule_set_cpu_target(const char* name) {
  return Guard("set_cpu_target", [&] { cpu::ChooseTarget(name == nullptr ? "" : name); });
}

ferrule_status ferrule_benchmark_copy(const ferrule_context* context, void* to, const void* from,
                                      size_t bytes, int32_t streaming) {
  return Guard("benchmark_copy", [&] {
    if (from == nullptr) {
      ferrule::Refuse(FERRULE_INVALID_ARGUMENT, "got a null pointer, expected memory");
    }
    cpu::BenchmarkCopy(ferrule::ReadContext(context), static_cast<std::byte*>(to),
                       static_cast<const std::byte*>(from), static_cast<int64_t>(bytes),
                       streaming != 0);
  });
}

ferrule_status ferrule_benchmark_arithmetic(const ferrule_context* context, int32_t dtype,
                                            int64_t count) {
  return Guard("benchmark_arithmetic", [&] {
    if (dtype < FERRULE_F32 || dtype > FERRULE_BF16 || count < 0 || count > int64_t{1} << 56) {
      ferrule::Refuse(FERRULE_INVALID_ARGUMENT, "got type code ", dtype, " and count ", count,
                      ", expected f32, f16 or bf16, and 0 to 2^56");
    }
    cpu::BenchmarkArithmetic(ferrule::ReadContext(context), static_cast<ferrule::DType>(dtype),
                             count);
  });
}
