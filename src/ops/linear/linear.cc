#include "ops/linear/linear.h"

#include "core/operands.h"
#include "core/overlap.h"
#include "ops/dispatch.h"

namespace ferrule {
namespace {

void Linear(const Context& context, const ferrule_linear_args& args) {
  const View x = RequiredView("x", args.x);
  const View weight = RequiredView("weight", args.weight);
  const View bias = OptionalView("bias", args.bias);
  const View out = RequiredView("out", args.out);
  RequireType(x, kDataTypes);
  RequireSameType(weight, x);
  RequireType(bias, kFloatingTypes);
  RequireSameType(out, x);
  if (x.rank == 0) RefuseShape(x, "[..., in_features]");
  const int last = x.rank - 1;
  if (weight.rank != 2 || weight.shape[1] != x.shape[last]) {
    RefuseShape(weight, "[out_features, ", x.shape[last], "] to match x");
  }
  const int64_t columns = weight.shape[0];
  RequireShape(bias, {&columns, 1}, ", one value for each row of weight");
  RequireShape(out, WithLastAxis(x, columns).dims());
  RequireOwnMemory(out, {&x, &weight, &bias});
  if (out.elements == 0) return;
  RunOnBackend(context, LinearParams{.x = AlongRow(x),
                                     .out = AlongRow(out),
                                     .rows = OuterAxes(std::array{&x, &out}, last),
                                     .weight = AlongRow(weight),
                                     .weight_row_stride = weight.strides[0],
                                     .bias = AlongRow(bias),
                                     .columns = columns,
                                     .depth = x.shape[last]});
}

}  // namespace
}  // namespace ferrule

ferrule_status ferrule_linear(const ferrule_context* context, const ferrule_linear_args* args) {
  return ferrule::Dispatch("linear", context, args, ferrule::Linear);
}
