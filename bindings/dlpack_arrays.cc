#include "dlpack_arrays.h"

#include <nanobind/ndarray.h>

#include <algorithm>

#include "element_types.h"

namespace ferrule::python::dlpack {
namespace {

using namespace nb::literals;

int32_t TypeOf(Name name, DLDataType given, nb::handle object) {
  for (const ElementType& type : kElementTypes) {
    if (given.code == type.dlpack_code && given.bits == type.bits && given.lanes == 1) {
      return type.dtype;
    }
  }
  RefuseElementType(name, Attribute(object, "dtype", "DLPack code " + std::to_string(given.code)));
}

nb::object Helper(const char* name) { return nb::module_::import_("ferrule._foreign").attr(name); }

// Sets a GPU array's stream, and returns the keyword that makes its pending work come first there.
nb::dict AgreeOnStream(Tensor& tensor, const Tensor& leader) {
  nb::dict keywords;
  if (!nb::hasattr(tensor.object, "__dlpack_device__")) return keywords;
  const nb::object place = tensor.object.attr("__dlpack_device__")();
  const auto type = static_cast<DLDeviceType>(nb::cast<int32_t>(nb::int_(place[0])));
  if (!FromDlpack({type, 0}, tensor.name, tensor.object).is_gpu()) return keywords;

  // These protocols number CUDA's default stream 1, and ROCm's 0.
  uintptr_t stream = 0;
  if (&leader == &tensor) {
    if (!nb::try_cast(Helper("find_stream")(tensor.object), stream)) {
      Refuse(FERRULE_UNSUPPORTED, tensor.name,
             "is on a GPU, but its library does not say which stream it works on: pass it through "
             "torch.from_dlpack or cupy.from_dlpack");
    }
    if (stream == 1) stream = 0;
  } else if (leader.device.is_gpu()) {
    stream = reinterpret_cast<uintptr_t>(leader.stream);
  }
  tensor.stream = reinterpret_cast<void*>(stream);  // NOLINT(*-int-to-ptr)
  keywords["stream"] = stream == 0 && type != kDLROCM ? 1 : stream;
  return keywords;
}

nb::object Export(Name name, nb::handle method, const nb::dict& keywords) {
  try {
    try {
      return method("max_version"_a = nb::make_tuple(DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION),
                    **keywords);
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_TypeError)) throw;
    }
    return method(**keywords);  // From before DLPack 1.0.
  } catch (nb::python_error& error) {
    error.restore();
    RefuseExport(name);
  }
}

// Before 1.0 DLPack could not mark an array read-only. Libraries of immutable arrays, such as JAX,
// show it by exposing a read-only buffer.
bool LooksImmutable(nb::handle object) {
  if (PyObject_CheckBuffer(object.ptr()) == 0) return false;
  Py_buffer buffer;
  if (PyObject_GetBuffer(object.ptr(), &buffer, PyBUF_STRIDES | PyBUF_WRITABLE) != 0) {
    PyErr_Clear();
    return true;
  }
  PyBuffer_Release(&buffer);
  return false;
}

}  // namespace

void Describe(const DLTensor& source, Tensor& tensor) {
  const Name name = tensor.name;
  tensor.device = FromDlpack(source.device, name, tensor.object);
  tensor.SetRank(source.ndim);
  tensor.view.dtype = TypeOf(name, source.dtype, tensor.object);
  tensor.view.data =
      source.data == nullptr ? nullptr : static_cast<char*>(source.data) + source.byte_offset;
  uint64_t dense = 1;
  for (int axis = source.ndim - 1; axis >= 0; dense *= source.shape[axis--]) {
    tensor.shape[axis] = source.shape[axis];
    tensor.strides[axis] = source.strides ? source.strides[axis] : static_cast<int64_t>(dense);
  }
}

bool Read(nb::handle object, Tensor& tensor, const Tensor& leader) {
  const Name name = tensor.name;
  if (!nb::hasattr(object, "__dlpack__")) return false;
  tensor.kind = Kind::kForeign;
  tensor.object = object;
  tensor.stream = nullptr;
  // A capsule that nobody has consumed releases the array when it goes.
  tensor.keep_alive = Export(name, object.attr("__dlpack__"), AgreeOnStream(tensor, leader));
  PyObject* capsule = tensor.keep_alive.ptr();
  if (PyCapsule_IsValid(capsule, "dltensor") != 0) {
    Describe(*static_cast<DLTensor*>(PyCapsule_GetPointer(capsule, "dltensor")), tensor);
    tensor.read_only = tensor.device.is_gpu() ? Helper("is_read_only")(object).is(Py_True)
                                              : LooksImmutable(object);
    return true;
  }
  const auto* managed =
      static_cast<DLManagedTensorVersioned*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
  if (managed == nullptr) RefuseExport(name);
  if (managed->version.major != DLPACK_MAJOR_VERSION) {
    Refuse(FERRULE_UNSUPPORTED, name,
           "uses DLPack " + std::to_string(managed->version.major) + ", expected 1");
  }
  Describe(managed->dl_tensor, tensor);
  // Writing to a copy would leave the caller's array as it was.
  tensor.read_only =
      (managed->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) != 0;
  return true;
}

nb::object AllocateOnGpu(const Tensor& model, const Form& form) {
  const char* other_type = form.dtype == model.view.dtype ? "" : FindElementType(form.dtype).name;
  nb::object fresh = Helper("allocate_on_gpu")(model.object, form.Shape(), other_type);
  if (fresh.is_none()) {
    Refuse(FERRULE_UNSUPPORTED, model.name,
           "is from a library with no empty() to make the result: pass out=");
  }
  return fresh;
}

nb::object Adopt(const Tensor& result, nb::handle model) {
  const nb::object from_dlpack = Helper("find_from_dlpack")(model);
  if (from_dlpack.is_none()) return nb::borrow(result.object);
  const ElementType& type = FindElementType(result.view.dtype);
  size_t shape[FERRULE_MAX_RANK];
  std::copy_n(result.shape, result.view.rank, shape);
  return from_dlpack(nb::ndarray<nb::array_api>(result.view.data, result.view.rank, shape,
                                                result.object, nullptr,
                                                {type.dlpack_code, type.bits, 1}, kDLCPU));
}

void RefuseExport(Name name) {
  const nb::python_error error;
  const std::string reason = Text(error.value());
  Refuse(FERRULE_INVALID_TYPE, name,
         "has no memory to share (" + reason.substr(0, reason.find('\n')) +
             "), expected a dense tensor");
}

}  // namespace ferrule::python::dlpack
