// PyTorch's tensors, autograd state and threads. Nothing here links or imports PyTorch: it is found
// when its first tensor arrives.
#pragma once

#include <span>

#include "tensor.h"

namespace ferrule::python::torch {

// A quick test, false for subclasses and until one tensor has been read.
bool IsPlainTensor(nb::handle object);

// False if the object is no PyTorch tensor.
bool Read(nb::handle object, Tensor& tensor);

bool IsGradEnabled();

// Refuses a call that autograd or a trace is following, rather than return a result cut off from
// it.
void RefuseIfRecorded(std::span<const Tensor> tensors);

// A new row-major tensor on the model's device.
nb::object Allocate(const Tensor& model, const Form& form);

// The type that a `dtype=` argument names.
int32_t ParseType(Name name, nb::handle dtype);

// Whether the tensor is a leaf of the autograd graph, or a view of one.
bool ViewsALeaf(nb::handle tensor);

// Tells autograd that it was written.
void BumpVersion(nb::handle tensor);

// Makes the call run on PyTorch's threads, and on no more than it would use.
void LendThreads(ferrule_context& context);

// From the CPU's default generator.
uint64_t DrawSeed();

// A tensor that the generator of the model's GPU fills, again at each replay of a graph.
nb::object DrawSeedOnDevice(const Tensor& model);

// torch_npu holds its own operators in a queue on the host, and launches them all when it is asked
// for the stream. So ask last, once nothing else is left for PyTorch to do.
void* CurrentStream(const Tensor& model);

// Memory on the model's GPU, from PyTorch's allocator. The list `owners` keeps it.
void* AllocateScratch(const Tensor& model, size_t bytes, nb::handle owners);

}  // namespace ferrule::python::torch
