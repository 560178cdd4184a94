#include "backends/cpu/kernels.h"
#include "ops/softmax/softmax.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/softmax/cpu.cc"
#include <hwy/foreach_target.h>

#include "ops/softmax/cpu_columns-inl.h"
#include "ops/softmax/cpu_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

void Softmax(const Context& context, const SoftmaxParams& params) {
  WithExpPrecision(params.operands[SoftmaxParams::kInput].dtype,
                   params.operands[SoftmaxParams::kOut].dtype,
                   [&]<class Precision>(Precision) HWY_ATTR {
                     if (SuitsColumns(params)) return SoftmaxAcrossRows<Precision>(context, params);
                     SoftmaxAlongRows<Precision>(context, params);
                   });
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

HWY_EXPORT(Softmax);

void Softmax(const Context& context, const SoftmaxParams& params) {
  HWY_DYNAMIC_DISPATCH(Softmax)(context, params);
}

}  // namespace ferrule::cpu
#endif
