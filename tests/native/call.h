// One call, which the case runner has read or the fuzzer has drawn.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "ferrule/ferrule.h"

// It ends where its allocation does, so that a sanitizer sees the first byte too far.
struct Buffer {
  Buffer(std::streamsize bytes, std::streamsize past_64) : size(bytes), misalignment(past_64) {
    void* allocated = nullptr;
    if (posix_memalign(&allocated, 64, misalignment + size) != 0) throw std::bad_alloc();
    memory.reset(static_cast<char*>(allocated));
    data = memory.get() + misalignment;
    std::fill_n(data, size, '\xFF');
  }

  std::unique_ptr<char, decltype(&std::free)> memory{nullptr, std::free};
  char* data;
  std::streamsize size;
  std::streamsize misalignment;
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
    operator double() const { return text != nullptr ? std::strtod(text, nullptr) : 0; }
    operator float() const { return static_cast<float>(operator double()); }
    operator uint64_t() const { return text != nullptr ? std::strtoull(text, nullptr, 10) : 0; }
    operator int64_t() const { return static_cast<int64_t>(operator uint64_t()); }
    operator int32_t() const { return static_cast<int32_t>(operator uint64_t()); }

    const ferrule_tensor* tensor;
    const char* text;
  };

  void ReadBuffer(std::istream& in) {
    std::streamsize size = 0;
    std::streamsize misalignment = 0;
    in >> size >> misalignment;
    in.ignore();
    in.read(buffers.emplace_back(size, misalignment).data, size);
  }

  void ReadTensor(std::istream& in) {
    std::string name;
    in >> name;
    Tensor& tensor = tensors[name];
    in >> tensor.buffer >> tensor.offset >> tensor.view.dtype >> tensor.view.rank;
    for (std::vector<int64_t>* values : {&tensor.shape, &tensor.strides}) {
      values->resize(tensor.view.rank);
      for (int64_t& value : *values) in >> value;
    }
    Describe(tensor);
  }

  void Describe(Tensor& tensor) {
    tensor.view.rank = static_cast<int32_t>(tensor.shape.size());
    tensor.view.data = buffers.at(tensor.buffer).data + tensor.offset;
    tensor.view.shape = tensor.shape.data();
    tensor.view.strides = tensor.strides.data();
  }

  // It allocates nothing, so that a test can make the operator's own allocations fail.
  Argument operator[](std::string_view name) const {
    const auto tensor = tensors.find(name);
    const auto scalar = scalars.find(name);
    return {tensor != tensors.end() ? &tensor->second.view : nullptr,
            scalar != scalars.end() ? scalar->second.c_str() : nullptr};
  }

  std::vector<std::string> Contents() const {
    std::vector<std::string> contents;
    contents.reserve(buffers.size());
    for (const Buffer& buffer : buffers) contents.emplace_back(buffer.data, buffer.size);
    return contents;
  }

  ferrule_context context = {.struct_size = sizeof context};
  std::vector<Buffer> buffers;
  std::map<std::string, Tensor, std::less<>> tensors;
  std::map<std::string, std::string, std::less<>> scalars;
};

using Operator = ferrule_status (*)(const Call& call);

Operator FindOperator(const std::string& name);

// Each runner is linked with one kind of device. This runs a call there, and leaves its writes in
// the buffers. It may add words of the form NAME=VALUE to `notes`.
ferrule_status RunOnDevice(Operator op, Call& call, std::ostream& notes);
