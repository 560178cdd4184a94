// A thread takes one pack from each half of a row. cpu_functions-inl.h explains the arithmetic.
#include "backends/gpu/divisor.h"
#include "backends/gpu/fragment.h"
#include "backends/gpu/kernel.h"
#include "backends/gpu/runtime.h"
#include "ops/activation/activation.h"
#include "ops/activation/gelu.h"

namespace ferrule::gpu {
namespace {

using Function = ActivationParams::Function;

template <class T, Function kFunction>
FERRULE_DEVICE float Activate(float x, float up) {
  if constexpr (kFunction == Function::kGelu) {
    using Tail = NormalTail<T>;
    const float t = Vendor::Reciprocal(fabsf(x) * Tail::kSlope + 1);
    float polynomial = Tail::Coefficient(Tail::kTerms - 1);
#pragma unroll
    for (int term = Tail::kTerms - 2; term >= 0; --term)
      polynomial = polynomial * t + Tail::Coefficient(term);
    const float root = Vendor::Exp2(x * (-kLog2E / 4) * x);
    const float tail = polynomial * t * root;  // Less one root.
    return x * (x < 0 ? tail : 1 - tail * root) * (x < 0 ? up * root : up);
  } else {
    const float gain = kFunction == Function::kSilu
                           ? -kLog2E / 2
                           : x * x * (-kLog2E * kGeluCubic) - kLog2E * kGeluLinear;
    const float root = Vendor::Exp2(fabsf(x) * gain);
    const float if_negative = x < 0 ? root : 1;
    return x * (Vendor::Reciprocal(root * root + 1) * if_negative) * (up * if_negative);
  }
}

template <class T, Function kFunction>
class ActivationKernel : public KernelDefaults {
 public:
  explicit ActivationKernel(const ActivationParams& params)
      : params_(params),
        rows_(params.rows),
        row_threads_(CeilDiv<int64_t>(params.length, Packs::kSize)) {}

  int64_t threads() const { return params_.rows.count * row_threads_.value(); }

  __device__ void operator()(int64_t block, Shared& /*shared*/) const {
    const Division in_row = row_threads_.Divide(ThreadInGrid(block));
    if (in_row.quotient >= params_.rows.count) return;
    int64_t starts[ActivationParams::kRoles];
    rows_.Locate(params_.rows, in_row.quotient, starts);
    const int64_t first = in_row.remainder * kWidth;
    const int64_t step = row_threads_.value() * kWidth;
    const Mask exists = FirstOf<kWidth>(params_.length - first) |
                        FirstOf<kWidth>(params_.length - first - step) << kWidth;
    const auto place = [&](int role) {
      return Along(params_.operands[role], starts[role], first, step);
    };

    const bool gated = params_.operands[ActivationParams::kUp].data != nullptr;
    const Packs gates = Packs::Load(place(ActivationParams::kGate), exists);
    auto values = Array<float, Packs::kSize>::Filled(1);
    if (gated) values = Packs::Load(place(ActivationParams::kUp), exists).template As<float>();
    const auto x = gates.template As<float>();
#pragma unroll
    for (int i = 0; i < Packs::kSize; ++i) values[i] = Activate<T, kFunction>(x[i], values[i]);
    Packs::From(values).Store(place(ActivationParams::kOut), exists);
  }

 private:
  static constexpr int kWidth = kPerAccess<T>;
  using Packs = Fragment<T, 2>;

  ActivationParams params_;
  RowFinder<ActivationParams::kRoles> rows_;
  Divisor row_threads_;
};

void Activation(const Context& context, const ActivationParams& params) {
  WithDataType(params.operands[ActivationParams::kOut].dtype, [&](auto type) {
    using T = decltype(type);
    switch (params.function) {
      case Function::kSilu:
        return LaunchThreads(context, ActivationKernel<T, Function::kSilu>(params));
      case Function::kGelu:
        return LaunchThreads(context, ActivationKernel<T, Function::kGelu>(params));
      case Function::kGeluTanh:
        return LaunchThreads(context, ActivationKernel<T, Function::kGeluTanh>(params));
    }
  });
}

const Offered<ActivationParams, Activation> kOffered;

}  // namespace
}  // namespace ferrule::gpu
