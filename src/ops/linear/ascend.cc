#include <aclnnop/aclnn_addmm.h>
#include <aclnnop/aclnn_mm.h>

#include <optional>

#include "backends/ascend/kernel.h"
#include "backends/ascend/operators.h"
#include "ops/linear/linear.h"

namespace ferrule::ascend {
namespace {

// The vendor's cubeMathType that sums in groups, which it has only for long f32 rows.
constexpr int8_t kSumInGroups = 4;
constexpr int64_t kMostInOneGroup = 2048;

void Linear(Plan& plan, const LinearParams& params) {
  const int64_t columns = params.columns;
  const int64_t depth = params.depth;
  const Tensor out = Argument("out", params.out.data, params.out.dtype, params.rows,
                              LinearParams::kOut, {columns}, {params.out.stride});
  std::optional<Tensor> bias;
  if (params.bias.data != nullptr) {
    bias = Argument("bias", params.bias.data, params.bias.dtype, {columns}, {params.bias.stride});
  }
  if (depth == 0) return bias ? Copy(plan, out, *bias) : Fill(plan, out, 0);

  const Tensor x = Argument("x", params.x.data, params.x.dtype, params.rows, LinearParams::kX,
                            {depth}, {params.x.stride});
  const Tensor rows = Dense(plan, x, x.dtype).Reshaped({params.rows.count, depth});
  // The vendor reads a dense or a transposed matrix where it lies.
  const Tensor weight =
      Argument("weight", params.weight.data, params.weight.dtype, {depth, columns},
               {params.weight.stride, params.weight_row_stride});
  const Tensor result = Staging(plan, out, x.dtype, x).Reshaped({params.rows.count, columns});
  const int8_t math = x.dtype == ACL_FLOAT && depth > kMostInOneGroup ? kSumInGroups : kKeepType;
  if (bias) {
    // A bias of a wider type would have the vendor convert the whole weight to that type.
    FERRULE_ACLNN(plan, Addmm, Dense(plan, *bias, x.dtype), rows, weight, /*beta=*/Scalar(1),
                  /*alpha=*/Scalar(1), result, math);
  } else {
    FERRULE_ACLNN(plan, Mm, rows, weight, result, math);
  }
  Deliver(plan, out, result);
}

const Offered<LinearParams, Linear> kOffered;

}  // namespace
}  // namespace ferrule::ascend
