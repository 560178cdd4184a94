// PyTorch's tensors, autograd state and threads. Nothing here links or imports PyTorch: it is found
// when its first tensor arrives.
#pragma once

#include <span>

#include "tensor.h"

namespace ferrule::python::torch {

// False if the object is no PyTorch tensor. Refuses one of which a gradient is being asked.
bool Read(Name name, nb::handle object, Tensor& tensor);

// A new row-major tensor of the model's shape, and of its type if `dtype` is None.
nb::object Allocate(Name dtype_name, const Tensor& model, nb::handle dtype);

// The type that a `dtype=` argument names.
int32_t ParseType(Name name, nb::handle dtype);

// Tells autograd that these were written.
void BumpVersions(std::span<const nb::handle> tensors);

// Makes the call run on PyTorch's threads, and on no more than it would use.
void LendThreads(ferrule_context& context);

// From the default generator.
uint64_t DrawSeed();

}  // namespace ferrule::python::torch
