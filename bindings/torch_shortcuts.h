// Functions that PyTorch's libraries export, each several times faster than the way through Python.
// Five are outside its stable ABI. So they serve plain tensors only, and only if all are found;
// otherwise torch_tensors.cc takes the public way.
#pragma once

#include <iterator>
#include <memory>
#include <optional>

#include "element_types.h"
#include "tensor.h"

namespace ferrule::python::torch {

class Shortcuts {
 public:
  static std::optional<Shortcuts> Find(nb::handle any_tensor);

  // Fills in the view of tensor.object. False unless it is a strided CPU tensor of a known type.
  bool Describe(Tensor& tensor) const;
  bool RequiresGrad(nb::handle tensor) const { return requires_grad_(*Payload(tensor)); }
  bool IsNegated(nb::handle tensor) const { return is_neg_(Payload(tensor)); }
  bool IsTracing() const { return *tracing_state_() != nullptr; }
  void BumpVersion(nb::handle tensor) const;
  // A row-major tensor on the CPU.
  nb::object Allocate(const Form& form) const;

 private:
  // An at::Tensor, which is one pointer.
  using Handle = void* const*;
  // Returns zero on success.
  template <class T>
  using Getter = int32_t (*)(Handle, T* result);

  static Handle Payload(nb::handle tensor) { return reinterpret_cast<Handle>(tensor.ptr() + 1); }

  bool (*requires_grad_)(const void* implementation);
  bool (*is_neg_)(Handle);
  void (*bump_version_)(Handle);
  PyObject* (*wrap_)(Handle);
  const std::shared_ptr<void>* (*tracing_state_)();

  Getter<void*> get_data_;
  Getter<int64_t> get_rank_;
  Getter<int64_t*> get_shape_;
  Getter<int64_t*> get_strides_;
  Getter<int32_t> get_dtype_;
  Getter<int32_t> get_device_;
  Getter<int32_t> get_layout_;
  int32_t (*empty_strided_)(int64_t rank, const int64_t* shape, const int64_t* strides,
                            int32_t dtype, int32_t device, int32_t device_index, Handle* result);
  int32_t (*delete_handle_)(Handle);
  int32_t cpu_;
  int32_t strided_;
  int32_t dtypes_[std::size(kElementTypes)];
};

// Looks a function up in the libraries that PyTorch has loaded. False if it is not there.
bool FindSymbol(const char* name, void** function);

template <class Function>
bool FindSymbol(const char* name, Function*& function) {
  return FindSymbol(name, reinterpret_cast<void**>(&function));
}

}  // namespace ferrule::python::torch
