#include "ops/activation/activation.h"

#include <algorithm>
#include <string_view>

#include "core/operands.h"
#include "core/overlap.h"
#include "ops/dispatch.h"

namespace ferrule {
namespace {

using enum ActivationParams::Role;
using Function = ActivationParams::Function;

Function ParseApproximate(const char* given) {
  const std::string_view name = given == nullptr ? "none" : given;
  if (name == "none") return Function::kGelu;
  if (name == "tanh") return Function::kGeluTanh;
  Refuse(FERRULE_INVALID_ARGUMENT, "approximate is '", name, "', expected 'none' or 'tanh'");
}

void Activate(const Context& context, const ferrule_tensor* given_x,
              const ferrule_tensor* given_out, Function function, bool gated) {
  const View x = RequiredView("x", given_x);
  const View out = RequiredView("out", given_out);
  RequireType(x, kDataTypes);
  RequireSameType(out, x);
  const int last = x.rank - 1;
  if (gated && (x.rank == 0 || x.shape[last] % 2 != 0)) RefuseShape(x, "[..., 2 * width]");
  RequireShape(out, (gated ? WithLastAxis(x, x.shape[last] / 2) : x).dims());
  gated ? RequireOwnMemory(out, {&x}) : RequireOwnMemory(out, {}, &x);
  if (out.elements == 0) return;

  const auto all = OuterAxes(std::array<const View*, kRoles>{&out, &x, &x}, x.rank);
  const auto stride = [&](int index) {
    return all.inner().length == 1 ? 1 : all.inner().strides[index];
  };
  ActivationParams params;
  params.length = all.inner().length;
  params.function = function;
  params.operands[kOut] = {out.data, x.dtype, stride(kOut)};
  params.operands[kGate] = {x.data, x.dtype, stride(kGate)};
  if (gated) {
    params.operands[kUp] = {x.data + out.shape[last] * x.strides[last] * SizeOf(x.dtype), x.dtype,
                            stride(kUp)};
  }
  for (int axis = 1; axis < all.rank; ++axis) params.rows.AddOuter(all.axes[axis]);
  RunOnBackend(context, params);
}

void SiluAndMul(const Context& context, const ferrule_silu_and_mul_args& args) {
  Activate(context, args.x, args.out, Function::kSilu, /*gated=*/true);
}

void GeluAndMul(const Context& context, const ferrule_gelu_and_mul_args& args) {
  Activate(context, args.x, args.out, ParseApproximate(args.approximate), /*gated=*/true);
}

void Gelu(const Context& context, const ferrule_gelu_args& args) {
  Activate(context, args.x, args.out, ParseApproximate(args.approximate), /*gated=*/false);
}

}  // namespace
}  // namespace ferrule

ferrule_status ferrule_silu_and_mul(const ferrule_context* context,
                                    const ferrule_silu_and_mul_args* args) {
  return ferrule::Dispatch("silu_and_mul", context, args, ferrule::SiluAndMul);
}

ferrule_status ferrule_gelu_and_mul(const ferrule_context* context,
                                    const ferrule_gelu_and_mul_args* args) {
  return ferrule::Dispatch("gelu_and_mul", context, args, ferrule::GeluAndMul);
}

ferrule_status ferrule_gelu(const ferrule_context* context, const ferrule_gelu_args* args) {
  return ferrule::Dispatch("gelu", context, args, ferrule::Gelu);
}
