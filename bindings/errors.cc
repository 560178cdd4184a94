#include "errors.h"

namespace ferrule::python {
namespace {

nb::object ExceptionFor(ferrule_status status) {
  switch (status) {
    case FERRULE_INVALID_ARGUMENT:
      return nb::borrow(PyExc_ValueError);
    case FERRULE_INVALID_TYPE:
      return nb::borrow(PyExc_TypeError);
    case FERRULE_INVALID_INDEX:
      return nb::borrow(PyExc_IndexError);
    case FERRULE_UNSUPPORTED:
      return nb::module_::import_("ferrule._errors").attr("UnsupportedError");
    case FERRULE_OUT_OF_MEMORY:
      return nb::borrow(PyExc_MemoryError);
    default:
      return nb::borrow(PyExc_RuntimeError);
  }
}

}  // namespace

void Raise(ferrule_status status, const std::string& message) {
  PyErr_Format(ExceptionFor(status).ptr(), "%s", message.c_str());
  throw nb::python_error();
}

}  // namespace ferrule::python
