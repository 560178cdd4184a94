// One call of an operator: reads its Python arguments, makes its result and runs it.
#pragma once

#include <cstdint>
#include <functional>

#include "tensor.h"
#include "torch_tensors.h"

namespace ferrule::python {

template <class Args>
using Entry = ferrule_status (*)(const ferrule_context*, const Args*);

class Call {
 public:
  explicit Call(const char* op) : op_(op) {}

  const Tensor& Input(const char* argument, nb::handle object);
  const ferrule_tensor* OptionalInput(const char* argument, nb::handle object) {
    return object.is_none() ? nullptr : &Input(argument, object).view;
  }
  // Lengths, which an NPU needs on the host.
  const ferrule_tensor* Lengths(const char* argument, nb::handle object);
  const Tensor& Output(const char* argument, nb::handle object) {
    const Tensor& tensor = Input(argument, object);
    Overwrite(argument, tensor);
    return tensor;
  }
  const ferrule_tensor* OptionalOutput(const char* argument, nb::handle object) {
    return object.is_none() ? nullptr : &Output(argument, object).view;
  }
  // Makes an argument that is already read an output too.
  void Overwrite(const char* argument, const Tensor& tensor);

  // A result: `out` if given, and otherwise a new array of the model's kind and device.
  const Tensor& Result(const Tensor& model, nb::handle out, const Form& form);
  // With the model's shape, and its type unless `dtype` is given.
  const Tensor& Result(const Tensor& model, nb::handle out, nb::handle dtype = nb::none());

  // Whether autograd wants the gradient of a tensor read so far, for a result that can carry it.
  bool NeedsGradient() const {
    return requires_grad_ && tensors_[0].kind == Kind::kTorch && torch::IsGradEnabled();
  }

  int64_t Integer(const char* argument, nb::handle object) const;
  double Real(const char* argument, nb::handle object) const;
  bool Flag(const char* argument, nb::handle object) const;
  const char* String(const char* argument, nb::handle object) const;
  // Reads 64 bits given as a number into `value`, or returns the tensor that holds them.
  const ferrule_tensor* BitsOrTensor(const char* argument, nb::handle object, uint64_t& value);
  // Likewise for an integer or a real number.
  const ferrule_tensor* IntegerOrTensor(const char* argument, nb::handle object, int64_t& value);
  const ferrule_tensor* RealOrTensor(const char* argument, nb::handle object, double& value);
  // Likewise for an optional scale.
  const ferrule_tensor* ScaleOrTensor(const char* argument, nb::handle object, float& value);
  // For a number whose 0 means something else to the C ABI.
  void RefuseZero(const char* argument, nb::handle object, bool is_zero,
                  const char* expected) const;

  // From PyTorch's generator for its tensors, and otherwise from the system.
  template <class Args>
  void DrawSeed(const Tensor& input, Args& args) {
    if (input.kind != Kind::kTorch) {
      args.fresh_seed = 1;
    } else if (input.device.is_gpu()) {
      seed_ = torch::DrawSeedOnDevice(input);
      args.seed_tensor = &Input("seed", seed_).view;
    } else {
      args.seed = torch::DrawSeed();
    }
  }

  // Runs the operator, whose work grows with `elements`. Returns None, its result or both.
  template <class Args>
  nb::object Run(Entry<Args> op, Args args, int64_t elements) {
    args.struct_size = sizeof args;
    if (has_torch_) torch::RefuseIfRecorded({tensors_, tensor_count_});
    if (tensors_[0].device.is_gpu()) {
      return RunOnGpu([&](const ferrule_context* context) { return op(context, &args); });
    }
    if (elements < kLongWork) {
      static constexpr ferrule_context kInline = {sizeof kInline, FERRULE_BACKEND_CPU, 1};
      return Finish(op(&kInline, &args));
    }
    const ferrule_context context = ThreadedContext();
    PyThreadState* state = PyEval_SaveThread();
    const ferrule_status status = op(&context, &args);
    PyEval_RestoreThread(state);
    return Finish(status);
  }

 private:
  // Below this many elements, threads and releasing the GIL would cost more than they give.
  static constexpr int64_t kLongWork = 8192;
  static constexpr int kMostTensors = 11;

  const Tensor& Read(const char* argument, nb::handle object);
  ferrule_context ThreadedContext() const;
  nb::object RunOnGpu(const std::function<ferrule_status(const ferrule_context*)>& op);
  nb::object Finish(ferrule_status status);

  const char* op_;
  Tensor tensors_[kMostTensors];
  size_t tensor_count_ = 0;
  bool has_torch_ = false;
  bool requires_grad_ = false;
  nb::handle written_[kMostTensors];  // The caller's PyTorch tensors that are outputs.
  size_t written_count_ = 0;
  struct {
    nb::object object;
    const Tensor* foreign = nullptr;  // A NumPy array that is yet to become the model's kind.
    nb::handle model;
  } results_[2];
  size_t result_count_ = 0;
  nb::object seed_;
};

// Whether `inplace=True` applies to it.
bool CanOverwrite(const Tensor& input);

}  // namespace ferrule::python
