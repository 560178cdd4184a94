// One call that the case runner has read.
#pragma once

#include <cstdlib>
#include <iostream>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "ferrule/ferrule.h"

// It ends where its allocation does, so that a sanitizer sees the first byte too far.
struct Buffer {
  explicit Buffer(std::istream& in) {
    in >> size >> misalignment;
    in.ignore();
    void* allocated = nullptr;
    if (posix_memalign(&allocated, 64, misalignment + size) != 0) throw std::bad_alloc();
    memory.reset(static_cast<char*>(allocated));
    data = memory.get() + misalignment;
    in.read(data, size);
  }

  std::unique_ptr<char, decltype(&std::free)> memory{nullptr, std::free};
  char* data;
  std::streamsize size = 0;
  std::streamsize misalignment = 0;
};

struct Call {
  struct Tensor {
    ferrule_tensor view;
    size_t buffer;
    int64_t offset;
    std::vector<int64_t> shape;
    std::vector<int64_t> strides;
  };

  // An argument, as whichever type its field has. One that was not sent is zero.
  struct Argument {
    operator const ferrule_tensor*() const { return tensor; }
    operator const char*() const { return text; }
    operator double() const { return text != nullptr ? std::stod(text) : 0; }
    operator uint64_t() const { return text != nullptr ? std::stoull(text) : 0; }
    operator int64_t() const { return static_cast<int64_t>(operator uint64_t()); }
    operator int32_t() const { return static_cast<int32_t>(operator uint64_t()); }

    const ferrule_tensor* tensor;
    const char* text;
  };

  void ReadTensor(std::istream& in) {
    std::string name;
    in >> name;
    Tensor& tensor = tensors[name];
    in >> tensor.buffer >> tensor.offset >> tensor.view.dtype >> tensor.view.rank;
    for (std::vector<int64_t>* values : {&tensor.shape, &tensor.strides}) {
      values->resize(tensor.view.rank);
      for (int64_t& value : *values) in >> value;
    }
    tensor.view.data = buffers.at(tensor.buffer).data + tensor.offset;
    tensor.view.shape = tensor.shape.data();
    tensor.view.strides = tensor.strides.data();
  }

  Argument operator[](const std::string& name) const {
    return {tensors.contains(name) ? &tensors.at(name).view : nullptr,
            scalars.contains(name) ? scalars.at(name).c_str() : nullptr};
  }

  ferrule_context context = {.struct_size = sizeof context};
  std::vector<Buffer> buffers;
  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::string> scalars;
};

using Operator = ferrule_status (*)(const Call& call);

// Each runner is linked with one kind of device. This runs a call there, and leaves its writes in
// the buffers. It may add words of the form NAME=VALUE to `notes`.
ferrule_status RunOnDevice(Operator op, Call& call, std::ostream& notes);
