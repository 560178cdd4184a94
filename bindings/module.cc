// ferrule._native.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "numpy_arrays.h"
#include "operators.h"

namespace ferrule::python {
namespace {

// A PyTorch tensor, allocated as results are.
nb::object EmptyLike(nb::handle model) {
  Call call("empty_like");
  const Tensor& tensor = call.Input("model", model);
  return torch::Allocate(tensor, Form(tensor));
}

using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void BenchmarkCopy(const Bytes& to, const Bytes& from, bool streaming) {
  Check(ferrule_benchmark_copy(nullptr, to.data(), from.data(), std::min(to.size(), from.size()),
                               streaming));
}

void BenchmarkRead(const Bytes& from, bool prefetching) {
  Check(ferrule_benchmark_copy(nullptr, nullptr, from.data(), from.size(), prefetching));
}

void BenchmarkArithmetic(nb::handle dtype, int64_t count) {
  Check(ferrule_benchmark_arithmetic(
      nullptr, numpy::ParseType({"benchmark_arithmetic", "dtype"}, dtype), count));
}

nb::list CpuTargets() {
  nb::list names;
  for (int32_t i = 0; const char* name = ferrule_available_cpu_target(i); ++i) names.append(name);
  return names;
}

nb::list Backends() {
  nb::list names;
  for (int32_t i = 0; const char* name = ferrule_backend_name(i); ++i) {
    if (ferrule_has_backend(i) != 0) names.append(name);
  }
  return names;
}

int32_t DeviceCount(const char* backend) {
  for (int32_t i = 0; const char* name = ferrule_backend_name(i); ++i) {
    if (std::string_view(name) != backend) continue;
    int32_t count = 0;
    Check(ferrule_device_count(i, &count));
    return count;
  }
  Refuse(FERRULE_INVALID_ARGUMENT, {"device_count", "backend"},
         std::string("is '") + backend + "', expected one of ferrule.backends()");
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): nanobind's macro.
NB_MODULE(_native, module) {
  numpy::Import();
  DefineSoftmaxOperators(module);
  DefineLayerOperators(module);
  DefineAttentionOperators(module);
  DefineOperator(module, "empty_like", EmptyLike);

  module.def("version", ferrule_version);
  module.def("backends", Backends);
  module.def("device_count", DeviceCount);
  module.def("synchronize", Synchronize);
  module.def("num_threads", ferrule_num_threads);
  module.def("set_num_threads", [](int32_t count) { Check(ferrule_set_num_threads(count)); });
  module.def("cpu_targets", CpuTargets);
  module.def("cpu_target", ferrule_cpu_target);
  module.def("set_cpu_target", [](const char* name) { Check(ferrule_set_cpu_target(name)); });
  module.def("benchmark_copy", BenchmarkCopy);
  module.def("benchmark_read", BenchmarkRead);
  module.def("benchmark_arithmetic", BenchmarkArithmetic);
}

}  // namespace ferrule::python
