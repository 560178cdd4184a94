// NumPy arrays, read directly: ml_dtypes' types have no DLPack or buffer export.
#pragma once

#include "tensor.h"

namespace ferrule::python::numpy {

void Import();

// False if the object is no NumPy array or scalar.
bool Read(nb::handle object, Tensor& tensor);

// A new row-major array.
nb::object Allocate(const Tensor& model, const Form& form);

// The type that a `dtype=` argument names.
int32_t ParseType(Name name, nb::handle dtype);

}  // namespace ferrule::python::numpy
