#include "torch_tensors.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

#include <atomic>

#include "dlpack_arrays.h"
#include "element_types.h"

namespace ferrule::python::torch {
namespace {

using namespace nb::literals;

// From PyTorch's stable C ABI.
using ParallelFor = int32_t(int64_t begin, int64_t end, int64_t grain,
                            void (*body)(int64_t begin, int64_t end, void* data), void* data);
using GetNumThreads = int32_t(uint32_t* count);

// Looked up once, since a tiny call has no time for it.
struct Api {
  explicit Api(nb::handle torch)
      : module(nb::borrow(torch)),
        tensor_type(torch.attr("Tensor")),
        requires_grad(tensor_type.attr("requires_grad")),
        is_neg(tensor_type.attr("is_neg")),
        empty_like(torch.attr("empty_like")),
        increment_version(torch.attr("_C").attr("_increment_version")),
        forward_ad(torch.attr("autograd").attr("forward_ad")),
        forward_ad_globals(forward_ad.attr("__dict__")),
        level_name(Own(PyUnicode_InternFromString("_current_level"))) {
    const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
    void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    parallel_for = reinterpret_cast<ParallelFor*>(dlsym(library, "torch_parallel_for"));
    get_num_threads = reinterpret_cast<GetNumThreads*>(dlsym(library, "torch_get_num_threads"));
    if (capsule.is_none() || parallel_for == nullptr || get_num_threads == nullptr) {
      Raise(FERRULE_UNSUPPORTED,
            "PyTorch is version " + Text(torch.attr("__version__")) + ", expected 2.10 or later");
    }
    exchange = static_cast<const DLPackExchangeAPI*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (exchange == nullptr) throw nb::python_error();
  }

  nb::object module;
  nb::object tensor_type;
  nb::object requires_grad;
  nb::object is_neg;
  nb::object empty_like;
  nb::object increment_version;
  nb::object forward_ad;
  nb::object forward_ad_globals;
  nb::object level_name;
  const DLPackExchangeAPI* exchange;
  ParallelFor* parallel_for;
  GetNumThreads* get_num_threads;
};

const Api* api = nullptr;  // Never freed: it must not outlive the interpreter as a static would.

// GNU OpenMP hangs in a forked child if the parent has used it.
std::atomic<bool> forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

bool IsTensor(nb::handle object) {
  if (api == nullptr) {
    const nb::handle torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (!torch || !nb::hasattr(torch, "Tensor") || !nb::isinstance(object, torch.attr("Tensor"))) {
      return false;
    }
    api = new Api(torch);
  }
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(api->tensor_type.ptr()));
}

nb::object Call(nb::handle function, nb::handle argument) {
  return Own(PyObject_CallOneArg(function.ptr(), argument.ptr()));
}

bool RequiresGrad(nb::handle object) {
  PyObject* property = api->requires_grad.ptr();
  return Own(Py_TYPE(property)->tp_descr_get(property, object.ptr(), nullptr)).is(Py_True);
}

bool HasTangent(nb::handle object) {
  PyObject* level = PyDict_GetItem(api->forward_ad_globals.ptr(), api->level_name.ptr());
  if (level != nullptr && PyLong_AsLong(level) < 0) return false;
  return !api->forward_ad.attr("unpack_dual")(object).attr("tangent").is_none();
}

// The first touch of each small page costs more than the kernel spends on it. NumPy does the same.
void AskForHugePages(nb::handle fresh, int64_t elements) {
  constexpr uintptr_t kHugePage = 2 << 20;
  if (elements < int64_t{kHugePage} / 2) return;
  const auto start = nb::cast<uintptr_t>(fresh.attr("data_ptr")());
  const uintptr_t begin = (start + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (start + nb::cast<uintptr_t>(fresh.attr("nbytes"))) & -kHugePage;
  // NOLINTNEXTLINE(*-int-to-ptr)
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

void RunOnTorchThreads(void* /*user_data*/, int32_t count, ferrule_task task, void* task_data) {
  struct Tasks {
    ferrule_task task;
    void* data;
  } tasks = {task, task_data};
  const auto run = [](int64_t begin, int64_t end, void* data) {
    const Tasks& self = *static_cast<Tasks*>(data);
    for (int64_t i = begin; i < end; ++i) self.task(self.data, static_cast<int32_t>(i));
  };
  api->parallel_for(0, count, 1, run, &tasks);
}

}  // namespace

bool Read(Name name, nb::handle object, Tensor& tensor) {
  if (!IsTensor(object)) return false;
  tensor.kind = Kind::kTorch;
  tensor.object = object;
  DLTensor exported;
  if (api->exchange->dltensor_from_py_object_no_sync(object.ptr(), &exported) != 0) {
    dlpack::RefuseExport(name);
  }
  dlpack::Describe(name, exported, tensor);
  if (exported.dtype.code == kDLInt) return true;

  // The export knows nothing of autograd, nor of the bit that makes a view stand for its negation.
  tensor.requires_grad = RequiresGrad(object);
  if ((tensor.requires_grad && api->module.attr("is_grad_enabled")().is(Py_True)) ||
      HasTangent(object)) {
    Refuse(FERRULE_UNSUPPORTED, name,
           "requires a gradient, but this operator has no derivative: detach it, or call under "
           "torch.no_grad()");
  }
  if (Call(api->is_neg, object).is(Py_True)) {
    tensor.keep_alive = object.attr("resolve_neg")();
    Read(name, tensor.keep_alive, tensor);
    tensor.read_only = true;
  }
  return true;
}

nb::object Allocate(Name dtype_name, const Tensor& model, nb::handle dtype) {
  if (!dtype.is_none()) ParseType(dtype_name, dtype);
  nb::object fresh =
      dtype.is_none() && model.IsRowMajor()
          ? Call(api->empty_like, model.object)
          : api->empty_like(model.object, "dtype"_a = dtype,
                            "memory_format"_a = api->module.attr("contiguous_format"));
  AskForHugePages(fresh, model.Elements());
  return fresh;
}

int32_t ParseType(Name name, nb::handle dtype) {
  if (!nb::isinstance(dtype, api->module.attr("dtype"))) RefuseObject(name, dtype, "a torch.dtype");
  for (const ElementType& type : kElementTypes) {
    if (dtype.is(api->module.attr(type.name))) return type.dtype;
  }
  RefuseElementType(name, Text(dtype));
}

void BumpVersions(std::span<const nb::handle> tensors) {
  const nb::object tuple = Own(PyTuple_New(std::ssize(tensors)));
  for (Py_ssize_t i = 0; i < std::ssize(tensors); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, tensors[i].inc_ref().ptr());
  }
  Call(api->increment_version, tuple);
}

void LendThreads(ferrule_context& context) {
  uint32_t count = 1;
  api->get_num_threads(&count);
  context.threads = static_cast<int32_t>(count);
  if (!forked) context.parallel_for = RunOnTorchThreads;
}

uint64_t DrawSeed() {
  const nb::object seed =
      api->module.attr("randint")(INT64_MAX, nb::make_tuple(), "device"_a = "cpu");
  return nb::cast<uint64_t>(seed.attr("item")());
}

}  // namespace ferrule::python::torch
