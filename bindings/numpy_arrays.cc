#include "numpy_arrays.h"

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#include <numpy/arrayobject.h>

#include <bit>
#include <string_view>

#include "element_types.h"

namespace ferrule::python::numpy {
namespace {

static_assert(sizeof(npy_intp) == sizeof(int64_t), "Ferrule needs a 64-bit platform");

PyArray_Descr* AsDescr(nb::handle object) { return reinterpret_cast<PyArray_Descr*>(object.ptr()); }

PyArrayObject* AsArray(nb::handle object) { return reinterpret_cast<PyArrayObject*>(object.ptr()); }

bool Matches(const ElementType& type, PyArray_Descr* descr) {
  if (PyDataType_ELSIZE(descr) * 8 != type.bits) return false;
  if (descr->type_num < NPY_USERDEF) return descr->kind == type.numpy_kind;
  // Only some versions of ml_dtypes put their module's name first.
  const std::string_view name = descr->typeobj->tp_name;
  return name.substr(name.rfind('.') + 1) == type.name;
}

int32_t TypeOf(Name name, PyArray_Descr* descr) {
  const nb::handle object = reinterpret_cast<PyObject*>(descr);
  if (!PyArray_ISNBO(descr->byteorder)) {
    Refuse(FERRULE_INVALID_TYPE, name, "has type " + Text(object) + ", expected native byte order");
  }
  for (const ElementType& type : kElementTypes) {
    if (Matches(type, descr)) return type.dtype;
  }
  RefuseElementType(name, Text(object));
}

// Other libraries print their types as "library.name".
nb::object ParseDescr(Name name, nb::handle dtype) {
  PyArray_Descr* descr = nullptr;
  if (PyArray_DescrConverter(dtype.ptr(), &descr) == 0) {
    PyErr_Clear();
    nb::module_::import_("ml_dtypes");  // Teaches NumPy the names of its types.
    const std::string text = Text(dtype);
    if (PyArray_DescrConverter(nb::str(text.c_str() + (text.rfind('.') + 1)).ptr(), &descr) == 0) {
      PyErr_Clear();
      Refuse(FERRULE_INVALID_TYPE, name, "is " + text + ", expected a floating type");
    }
  }
  return nb::steal(reinterpret_cast<PyObject*>(descr));
}

nb::object DescrOf(const Tensor& model, int32_t dtype) {
  if (model.kind == Kind::kNumpy && dtype == model.view.dtype) {
    return nb::borrow(reinterpret_cast<PyObject*>(PyArray_DESCR(AsArray(model.object))));
  }
  return ParseDescr({}, nb::str(FindElementType(dtype).name));
}

}  // namespace

void Import() {
  if (_import_array() < 0) throw nb::python_error();
}

bool Read(nb::handle object, Tensor& tensor) {
  const Name name = tensor.name;
  const bool is_scalar = !PyArray_Check(object.ptr());
  if (is_scalar) {
    if (!PyArray_IsScalar(object.ptr(), Generic)) return false;
    object = tensor.keep_alive = Own(PyArray_FromScalar(object.ptr(), nullptr));
  } else if (!PyArray_CheckExact(object.ptr()) && nb::hasattr(object, "_mask")) {
    RefuseObject(name, object, "an array without a mask: use its filled()");
  }
  PyArrayObject* array = AsArray(object);
  tensor.kind = Kind::kNumpy;
  tensor.object = object;
  tensor.read_only = is_scalar || !PyArray_ISWRITEABLE(array);
  tensor.SetRank(PyArray_NDIM(array));
  tensor.view.data = PyArray_DATA(array);
  tensor.view.dtype = TypeOf(name, PyArray_DESCR(array));
  const int64_t size = PyArray_ITEMSIZE(array);
  const int shift = std::countr_zero(static_cast<uint64_t>(size));
  for (int axis = 0; axis < tensor.view.rank; ++axis) {
    const int64_t bytes = PyArray_STRIDE(array, axis);
    tensor.shape[axis] = PyArray_DIM(array, axis);
    tensor.strides[axis] = bytes >> shift;
    if ((bytes & (size - 1)) != 0 && tensor.shape[axis] > 1) {
      Refuse(FERRULE_INVALID_ARGUMENT, name,
             "has a stride of " + std::to_string(bytes) +
                 " bytes, expected a multiple of its element size " + std::to_string(size));
    }
  }
  return true;
}

nb::object Allocate(const Tensor& model, const Form& form) {
  nb::object descr = DescrOf(model, form.dtype);
  if (model.kind == Kind::kNumpy) {
    return Own(PyArray_Empty(form.rank, form.shape, AsDescr(descr.release()), 0));
  }
  // Other libraries copy what they import unless it is aligned like their own arrays.
  constexpr uintptr_t kAlignment = 64;
  const nb::module_ numpy = nb::module_::import_("numpy");
  const nb::object bytes = numpy.attr("empty")(
      form.Elements() * PyDataType_ELSIZE(AsDescr(descr)) + kAlignment, "uint8");
  const auto address = reinterpret_cast<uintptr_t>(PyArray_DATA(AsArray(bytes)));
  return numpy.attr("ndarray")(form.Shape(), descr, bytes, -address % kAlignment);
}

int32_t ParseType(Name name, nb::handle dtype) {
  return TypeOf(name, AsDescr(ParseDescr(name, dtype)));
}

}  // namespace ferrule::python::numpy
