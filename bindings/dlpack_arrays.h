// Arrays of any library that speaks DLPack.
#pragma once

#include <dlpack/dlpack.h>

#include "tensor.h"

namespace ferrule::python::dlpack {

// Fills in the view. tensor.object is already set.
void Describe(const DLTensor& source, Tensor& tensor);

// Reads through __dlpack__. False if the object has none. `leader` is the call's first tensor,
// which may be this one: on a GPU the call runs on its stream.
bool Read(nb::handle object, Tensor& tensor, const Tensor& leader);

// A new row-major array from the model's own library.
nb::object AllocateOnGpu(const Tensor& model, const Form& form);

// Hands a finished NumPy result to the library that `model` came from.
nb::object Adopt(const Tensor& result, nb::handle model);

// Turns the pending error of a library that would not export its array into a refusal.
[[noreturn]] void RefuseExport(Name name);

}  // namespace ferrule::python::dlpack
