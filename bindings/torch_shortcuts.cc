#include "torch_shortcuts.h"

#include <dlfcn.h>

#include <algorithm>
#include <exception>

namespace ferrule::python::torch {

bool FindSymbol(const char* name, void** function) {
  static void* const library = dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD);
  *function = dlsym(library, name);
  return *function != nullptr;
}

std::optional<Shortcuts> Shortcuts::Find(nb::handle any_tensor) {
  const auto find_constant = [](const std::string& name, int32_t& value) {
    int32_t (*get)() = nullptr;
    if (FindSymbol(("aoti_torch_" + name).c_str(), get)) value = get();
    return get != nullptr;
  };
  Shortcuts found = {};
  // A mangled name spells out its function's parameters, so one that changes is not found.
  bool usable =
      PyLong_AsVoidPtr(any_tensor.attr("_cdata").ptr()) == *Payload(any_tensor) &&
      FindSymbol("_ZNK3c1010TensorImpl13requires_gradEv", found.requires_grad_) &&
      FindSymbol("_ZN2at6native6is_negERKNS_6TensorE", found.is_neg_) &&
      FindSymbol("_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE", found.bump_version_) &&
      FindSymbol("_Z16THPVariable_WrapRKN2at10TensorBaseE", found.wrap_) &&
      FindSymbol("_ZN5torch3jit6tracer15getTracingStateEv", found.tracing_state_) &&
      FindSymbol("aoti_torch_get_data_ptr", found.get_data_) &&
      FindSymbol("aoti_torch_get_dim", found.get_rank_) &&
      FindSymbol("aoti_torch_get_sizes", found.get_shape_) &&
      FindSymbol("aoti_torch_get_strides", found.get_strides_) &&
      FindSymbol("aoti_torch_get_dtype", found.get_dtype_) &&
      FindSymbol("aoti_torch_get_device_type", found.get_device_) &&
      FindSymbol("aoti_torch_get_layout", found.get_layout_) &&
      FindSymbol("aoti_torch_empty_strided", found.empty_strided_) &&
      FindSymbol("aoti_torch_delete_tensor_object", found.delete_handle_) &&
      find_constant("device_type_cpu", found.cpu_) &&
      find_constant("layout_strided", found.strided_);
  for (size_t i = 0; i < std::size(kElementTypes); ++i) {
    usable &= find_constant(std::string("dtype_") + kElementTypes[i].name, found.dtypes_[i]);
  }
  return usable ? std::optional(found) : std::nullopt;
}

bool Shortcuts::Describe(Tensor& tensor) const {
  const Handle handle = Payload(tensor.object);
  int32_t device = 0;
  int32_t layout = 0;
  int32_t dtype = 0;
  int64_t rank = 0;
  int64_t* shape = nullptr;
  int64_t* strides = nullptr;
  if (get_device_(handle, &device) || device != cpu_ || get_layout_(handle, &layout) ||
      layout != strided_ || get_dtype_(handle, &dtype) || get_rank_(handle, &rank) ||
      get_shape_(handle, &shape) || get_strides_(handle, &strides) ||
      get_data_(handle, &tensor.view.data)) {
    return false;
  }
  const auto* known = std::ranges::find(dtypes_, dtype);
  if (known == std::end(dtypes_)) return false;
  tensor.view.dtype = kElementTypes[known - dtypes_].dtype;
  tensor.SetRank(static_cast<int>(rank));
  for (int axis = 0; axis < rank; ++axis) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = strides[axis];
  }
  return true;
}

void Shortcuts::BumpVersion(nb::handle tensor) const {
  try {
    bump_version_(Payload(tensor));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // A tensor from inference mode has no version.
  }
}

nb::object Shortcuts::Allocate(const Form& form) const {
  int64_t strides[FERRULE_MAX_RANK];
  uint64_t dense = 1;
  for (int axis = form.rank - 1; axis >= 0; --axis) {
    strides[axis] = static_cast<int64_t>(dense);
    dense *= std::max<int64_t>(form.shape[axis], 1);
  }
  const int32_t dtype = dtypes_[form.dtype - FERRULE_F32];
  Handle fresh = nullptr;
  if (empty_strided_(form.rank, form.shape, strides, dtype, cpu_, -1, &fresh) != 0) {
    throw std::bad_alloc();
  }
  PyObject* wrapped = wrap_(fresh);
  delete_handle_(fresh);
  return Own(wrapped);
}

}  // namespace ferrule::python::torch
