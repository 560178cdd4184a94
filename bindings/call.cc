#include "call.h"

#include <exception>

#include "dlpack_arrays.h"
#include "element_types.h"
#include "numpy_arrays.h"
#include "torch_tensors.h"

namespace ferrule::python {
namespace {

bool IsNumpyScalar(nb::handle object, const char* base) {
  return nb::isinstance(object, nb::module_::import_("numpy").attr(base));
}

bool IsNumber(nb::handle object) {
  return PyFloat_Check(object.ptr()) || PyLong_Check(object.ptr()) ||
         (!nb::hasattr(object, "__len__") && IsNumpyScalar(object, "generic"));
}

[[noreturn, gnu::cold]] void RefuseDevice(const Tensor& tensor, const Tensor& leader) {
  Refuse(FERRULE_INVALID_ARGUMENT, tensor.name,
         "is on " + Spell(tensor.device) + ", expected " + Spell(leader.device) + " like " +
             leader.name.argument);
}

// Lends PyTorch's allocator to a call, which runs without the GIL.
struct TorchScratch {
  static void* Allocate(void* user_data, size_t bytes) noexcept {
    auto& self = *static_cast<TorchScratch*>(user_data);
    const nb::gil_scoped_acquire held;
    try {
      return torch::AllocateScratch(self.model, bytes, self.owners);
    } catch (...) {
      self.failure = std::current_exception();
      return nullptr;
    }
  }

  const Tensor& model;
  nb::list owners;
  std::exception_ptr failure;
};

}  // namespace

const Tensor& Call::Read(const char* argument, nb::handle object) {
  Tensor& tensor = tensors_[tensor_count_++];
  tensor.name = {op_, argument};
  if ((!torch::IsPlainTensor(object) && numpy::Read(object, tensor)) ||
      torch::Read(object, tensor) || dlpack::Read(object, tensor, tensors_[0])) {
    has_torch_ |= tensor.kind == Kind::kTorch;
    requires_grad_ |= tensor.requires_grad;
    return tensor;
  }
  RefuseObject(tensor.name, object, "a NumPy array, a PyTorch tensor or another DLPack array");
}

const Tensor& Call::Input(const char* argument, nb::handle object) {
  const Tensor& tensor = Read(argument, object);
  if (tensor.device != tensors_[0].device) RefuseDevice(tensor, tensors_[0]);
  return tensor;
}

const ferrule_tensor* Call::Lengths(const char* argument, nb::handle object) {
  if (!tensors_[0].device.is_npu()) return &Input(argument, object).view;
  const Tensor& tensor = Read(argument, object);
  if (tensor.device.is_gpu()) {
    Refuse(FERRULE_INVALID_ARGUMENT, tensor.name,
           "is on " + Spell(tensor.device) + ", expected cpu, as Ascend reads lengths on the host");
  }
  return &tensor.view;
}

void Call::Overwrite(const char* argument, const Tensor& tensor) {
  if (tensor.read_only) {
    Refuse(FERRULE_INVALID_ARGUMENT, {op_, argument}, "is read-only, expected a writable tensor");
  }
  if (tensor.kind == Kind::kTorch) written_[written_count_++] = tensor.object;
}

const Tensor& Call::Result(const Tensor& model, nb::handle out, nb::handle dtype) {
  Form form(model);
  if (!dtype.is_none()) {
    form.dtype =
        (model.kind == Kind::kTorch ? torch::ParseType : numpy::ParseType)({op_, "dtype"}, dtype);
    if (form.dtype > FERRULE_F64) {
      Refuse(FERRULE_INVALID_TYPE, {op_, "dtype"},
             std::string("is ") + FindElementType(form.dtype).name + ", expected a floating type");
    }
  }
  return Result(model, out, form);
}

const Tensor& Call::Result(const Tensor& model, nb::handle out, const Form& form) {
  auto& result = results_[result_count_++];
  if (out.is_none()) {
    const auto allocate_other = model.device.is_gpu() ? dlpack::AllocateOnGpu : numpy::Allocate;
    result.object = (model.kind == Kind::kTorch ? torch::Allocate : allocate_other)(model, form);
    const Tensor& fresh = Input("out", result.object);
    if (model.kind == Kind::kForeign && !model.device.is_gpu()) {
      result.foreign = &fresh;
      result.model = model.object;
    }
    return fresh;
  }
  result.object = nb::borrow(out);
  const Tensor& given = out.is(model.object) ? model : Input("out", out);
  Overwrite("out", given);
  if (given.view.dtype != form.dtype) {
    Refuse(FERRULE_INVALID_TYPE, {op_, "out"},
           std::string("has type ") + FindElementType(given.view.dtype).name + ", expected " +
               FindElementType(form.dtype).name);
  }
  return given;
}

int64_t Call::Integer(const char* argument, nb::handle object) const {
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  if (overflow != 0) {
    Refuse(FERRULE_INVALID_ARGUMENT, {op_, argument}, "is " + Text(object) + ", expected 64 bits");
  }
  if (value == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    RefuseObject({op_, argument}, object, "an integer");
  }
  return value;
}

double Call::Real(const char* argument, nb::handle object) const {
  const double value = PyFloat_AsDouble(object.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    RefuseObject({op_, argument}, object, "a number");
  }
  return value;
}

bool Call::Flag(const char* argument, nb::handle object) const {
  if (!PyLong_Check(object.ptr()) && !IsNumpyScalar(object, "bool_")) {
    RefuseObject({op_, argument}, object, "True or False");
  }
  return PyObject_IsTrue(object.ptr()) != 0;
}

const char* Call::String(const char* argument, nb::handle object) const {
  if (!PyUnicode_Check(object.ptr())) RefuseObject({op_, argument}, object, "a string");
  const char* text = PyUnicode_AsUTF8AndSize(object.ptr(), nullptr);
  if (text == nullptr) throw nb::python_error();
  return text;
}

const ferrule_tensor* Call::BitsOrTensor(const char* argument, nb::handle object, uint64_t& value) {
  if (!PyLong_Check(object.ptr())) {
    if (nb::hasattr(object, "__dlpack__") && !IsNumpyScalar(object, "generic")) {
      return &Input(argument, object).view;
    }
    if (PyIndex_Check(object.ptr()) == 0) {
      RefuseObject({op_, argument}, object, "an integer or an int64 tensor");
    }
  }
  // Signed or unsigned: a negative number has the bits that it has in an int64 tensor.
  if (!nb::try_cast(object, value)) value = Integer(argument, object);
  return nullptr;
}

const ferrule_tensor* Call::IntegerOrTensor(const char* argument, nb::handle object,
                                            int64_t& value) {
  if (!IsNumber(object)) return &Input(argument, object).view;
  value = Integer(argument, object);
  return nullptr;
}

const ferrule_tensor* Call::RealOrTensor(const char* argument, nb::handle object, double& value) {
  if (!IsNumber(object)) return &Input(argument, object).view;
  value = Real(argument, object);
  return nullptr;
}

const ferrule_tensor* Call::ScaleOrTensor(const char* argument, nb::handle object, float& value) {
  if (object.is_none()) return nullptr;
  if (!IsNumber(object)) return &Input(argument, object).view;
  value = static_cast<float>(Real(argument, object));
  RefuseZero(argument, object, value == 0, "a float32 that is not 0");
  return nullptr;
}

void Call::RefuseZero(const char* argument, nb::handle object, bool is_zero,
                      const char* expected) const {
  if (is_zero)
    Refuse(FERRULE_INVALID_ARGUMENT, {op_, argument},
           "is " + Text(object) + ", expected " + expected);
}

nb::object Call::RunOnGpu(const std::function<ferrule_status(const ferrule_context*)>& op) {
  const Tensor& leader = tensors_[0];
  ferrule_context context = UseDevice(leader.device);
  context.stream = leader.stream;
  TorchScratch scratch = {leader};
  if (leader.kind == Kind::kTorch) {
    context.stream = torch::CurrentStream(leader);
    context.allocate_scratch = TorchScratch::Allocate;
    context.user_data = &scratch;
  }
  // A launch blocks while the stream's queue is full.
  PyThreadState* state = PyEval_SaveThread();
  const ferrule_status status = op(&context);
  PyEval_RestoreThread(state);
  if (scratch.failure) std::rethrow_exception(scratch.failure);
  return Finish(status);
}

ferrule_context Call::ThreadedContext() const {
  ferrule_context context = {};
  context.struct_size = sizeof context;
  if (has_torch_) torch::LendThreads(context);
  return context;
}

nb::object Call::Finish(ferrule_status status) {
  Check(status);
  for (size_t i = 0; i < written_count_; ++i) torch::BumpVersion(written_[i]);
  const auto take = [&](auto& result) {
    return result.foreign != nullptr ? dlpack::Adopt(*result.foreign, result.model)
                                     : std::move(result.object);
  };
  if (result_count_ == 2) return nb::make_tuple(take(results_[0]), take(results_[1]));
  return result_count_ == 1 ? take(results_[0]) : nb::none();
}

bool CanOverwrite(const Tensor& input) {
  return !input.read_only && !input.IsExpanded() &&
         !(input.requires_grad && torch::ViewsALeaf(input.object));
}

}  // namespace ferrule::python
