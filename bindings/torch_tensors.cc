#include "torch_tensors.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>

#include "dlpack_arrays.h"
#include "element_types.h"
#include "torch_shortcuts.h"

namespace ferrule::python::torch {
namespace {

using namespace nb::literals;

// From PyTorch's stable C ABI.
using ParallelFor = int32_t(int64_t begin, int64_t end, int64_t grain,
                            void (*body)(int64_t begin, int64_t end, void* data), void* data);
using GetNumThreads = int32_t(uint32_t* count);

const DLPackExchangeAPI* FindExchange(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (capsule.is_none()) return nullptr;
  void* exchange = PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api");
  if (exchange == nullptr) throw nb::python_error();
  return static_cast<const DLPackExchangeAPI*>(exchange);
}

// Looked up once, since a tiny call has no time for it.
struct Api {
  Api(nb::handle torch, nb::handle any_tensor)
      : module(nb::borrow(torch)),
        tensor_type(torch.attr("Tensor")),
        parameter_type(torch.attr("nn").attr("Parameter")),
        is_grad_enabled(torch.attr("is_grad_enabled")),
        forward_ad(torch.attr("autograd").attr("forward_ad")),
        forward_ad_globals(forward_ad.attr("__dict__")),
        level_name(Own(PyUnicode_InternFromString("_current_level"))),
        no_level(nb::int_(-1)),
        shortcuts(Shortcuts::Find(any_tensor)),
        exchange(FindExchange(tensor_type)) {
    if (exchange == nullptr || !FindSymbol("torch_parallel_for", parallel_for) ||
        !FindSymbol("torch_get_num_threads", get_num_threads)) {
      Raise(FERRULE_UNSUPPORTED,
            "PyTorch is version " + Text(torch.attr("__version__")) + ", expected 2.10 or later");
    }
  }

  // Any other subclass may have its own ideas.
  bool IsPlain(nb::handle object) const {
    return object.type().is(tensor_type) || object.type().is(parameter_type);
  }

  const Shortcuts* ShortcutsFor(nb::handle tensor) const {
    return shortcuts && IsPlain(tensor) ? &*shortcuts : nullptr;
  }

  nb::object module;
  nb::object tensor_type;
  nb::object parameter_type;
  nb::object is_grad_enabled;
  nb::object forward_ad;
  nb::object forward_ad_globals;
  nb::object level_name;
  nb::object no_level;
  std::optional<Shortcuts> shortcuts;
  const DLPackExchangeAPI* exchange;
  ParallelFor* parallel_for = nullptr;
  GetNumThreads* get_num_threads = nullptr;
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
    api = new Api(torch, object);
  }
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(api->tensor_type.ptr()));
}

bool InForwardMode() {
  return PyDict_GetItemWithError(api->forward_ad_globals.ptr(), api->level_name.ptr()) !=
         api->no_level.ptr();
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

// torch_npu may keep a tensor in a tiled format, which its strides do not describe.
void RequirePlainNpuFormat(const Tensor& tensor) {
  static constexpr int kPlain[] = {/*NCHW*/ 0, /*NHWC*/ 1, /*ND*/ 2, /*NCDHW*/ 30};
  const nb::object format = nb::module_::import_("torch_npu").attr("get_npu_format")(tensor.object);
  if (std::ranges::count(kPlain, nb::cast<int>(nb::int_(format))) == 0) {
    Refuse(FERRULE_UNSUPPORTED, tensor.name,
           "has NPU format " + Text(format) + ", expected ND: use torch_npu.npu_format_cast(x, 2)");
  }
}

void DescribeThroughExchange(Tensor& tensor) {
  const DLPackExchangeAPI* exchange =
      IsPlainTensor(tensor.object) ? api->exchange : FindExchange(tensor.object.type());
  if (exchange == nullptr) RefuseObject(tensor.name, tensor.object, "a tensor that holds data");
  DLTensor exported;
  if (exchange->dltensor_from_py_object_no_sync(tensor.object.ptr(), &exported) != 0) {
    dlpack::RefuseExport(tensor.name);
  }
  dlpack::Describe(exported, tensor);
  if (tensor.device.is_npu()) {
    RequirePlainNpuFormat(tensor);
    tensor.stream = nullptr;
  } else if (tensor.device.is_gpu() &&
             exchange->current_work_stream(exported.device.device_type, exported.device.device_id,
                                           &tensor.stream) != 0) {
    throw nb::python_error();
  }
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

bool IsPlainTensor(nb::handle object) { return api != nullptr && api->IsPlain(object); }

bool Read(nb::handle object, Tensor& tensor) {
  if (!IsTensor(object)) return false;
  tensor.kind = Kind::kTorch;
  tensor.object = object;
  const Shortcuts* shortcuts = api->ShortcutsFor(object);
  if (shortcuts == nullptr || !shortcuts->Describe(tensor)) DescribeThroughExchange(tensor);

  // The view says nothing of autograd, nor of the bit that makes a view stand for its negation.
  tensor.requires_grad =
      shortcuts ? shortcuts->RequiresGrad(object) : object.attr("requires_grad").is(Py_True);
  if (shortcuts ? shortcuts->IsNegated(object) : object.attr("is_neg")().is(Py_True)) {
    tensor.keep_alive = object.attr("resolve_neg")();
    Read(tensor.keep_alive, tensor);
    tensor.read_only = true;
  }
  return true;
}

bool IsGradEnabled() { return api->is_grad_enabled().is(Py_True); }

void RefuseIfRecorded(std::span<const Tensor> tensors) {
  if (api->shortcuts ? api->shortcuts->IsTracing()
                     : api->module.attr("jit").attr("is_tracing")().is(Py_True)) {
    Refuse(FERRULE_UNSUPPORTED, tensors[0].name,
           "is being traced, and torch.jit.trace would record the result as a constant");
  }
  const bool forward_mode = InForwardMode();
  for (const Tensor& tensor : tensors) {
    if (tensor.kind != Kind::kTorch) continue;
    if ((tensor.requires_grad && IsGradEnabled()) ||
        (forward_mode &&
         !api->forward_ad.attr("unpack_dual")(tensor.object).attr("tangent").is_none())) {
      Refuse(
          FERRULE_UNSUPPORTED, tensor.name,
          "requires a gradient, which this call cannot give: only the softmax family, rms_norm and "
          "layer_norm have one, in reverse mode, for a PyTorch input and without out=. Detach it, "
          "or call under torch.no_grad()");
    }
  }
}

nb::object Allocate(const Tensor& model, const Form& form) {
  const Shortcuts* shortcuts = api->ShortcutsFor(model.object);
  nb::object fresh =
      shortcuts && !model.device.is_gpu()
          ? shortcuts->Allocate(form)
          : model.object.attr("new_empty")(
                form.Shape(), "dtype"_a = api->module.attr(FindElementType(form.dtype).name));
  if (!model.device.is_gpu()) AskForHugePages(fresh, form.Elements());
  return fresh;
}

int32_t ParseType(Name name, nb::handle dtype) {
  if (!nb::isinstance(dtype, api->module.attr("dtype"))) RefuseObject(name, dtype, "a torch.dtype");
  for (const ElementType& type : kElementTypes) {
    if (dtype.is(api->module.attr(type.name))) return type.dtype;
  }
  RefuseElementType(name, Text(dtype));
}

bool ViewsALeaf(nb::handle tensor) {
  const nb::object base = tensor.attr("_base");
  return (base.is_none() ? tensor : nb::handle(base)).attr("is_leaf").is(Py_True);
}

void BumpVersion(nb::handle tensor) {
  if (const Shortcuts* shortcuts = api->ShortcutsFor(tensor)) return shortcuts->BumpVersion(tensor);
  api->module.attr("autograd").attr("graph").attr("increment_version")(tensor);
}

void LendThreads(ferrule_context& context) {
  uint32_t count = 1;
  api->get_num_threads(&count);
  context.threads = static_cast<int32_t>(count);
  if (!forked) context.parallel_for = RunOnTorchThreads;
}

nb::object DrawSeedOnDevice(const Tensor& model) {
  return model.object.attr("new_empty")(nb::tuple(), "dtype"_a = api->module.attr("int64"))
      .attr("random_")();
}

void* CurrentStream(const Tensor& model) {
  if (!model.device.is_npu()) return model.stream;
  const nb::object stream = api->module.attr("npu").attr("current_stream")(model.device.index);
  return PyLong_AsVoidPtr(stream.attr("npu_stream").ptr());
}

void* AllocateScratch(const Tensor& model, size_t bytes, nb::handle owners) {
  const nb::object scratch =
      model.object.attr("new_empty")(bytes, "dtype"_a = api->module.attr("uint8"));
  owners.attr("append")(scratch);
  // The block's last use, or PyTorch's filling of it, may still be held back.
  CurrentStream(model);
  return PyLong_AsVoidPtr(scratch.attr("data_ptr")().ptr());
}

uint64_t DrawSeed() {
  Tensor seed;
  seed.name = {"torch", "seed"};
  seed.SetRank(0);
  seed.view.dtype = FERRULE_I64;
  // torch.randint draws the same way, but takes three times as long.
  const nb::object drawn = api->shortcuts ? api->shortcuts->Allocate(Form(seed))
                                          : api->module.attr("tensor")(0, "device"_a = "cpu");
  drawn.attr("random_")();
  Read(drawn, seed);
  if (seed.view.data == nullptr) RefuseObject(seed.name, drawn, "a tensor that holds data");
  return *static_cast<const uint64_t*>(seed.view.data);
}

}  // namespace ferrule::python::torch
