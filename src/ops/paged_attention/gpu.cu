// Up to four launches: the plan, sequences of few rows, those of many, and the merge.
#include <algorithm>

#include "backends/gpu/kernel.h"
#include "ops/paged_attention/gpu_attend.h"

namespace ferrule::gpu {
namespace {

template <class Matrix>
void RunTasks(const Context& context, const AttentionParams& params, const AttentionPlan& plan,
              TaskKind kind) {
  Launch(context, {plan.bounds(kind).most_tasks * params.keys.heads, Matrix::kThreads},
         Attend<Matrix>(context, params, plan.schedule(), kind));
}

template <class T, int kDim>
void Run(const Context& context, const AttentionParams& params) {
  using Few = MatrixTile<T, kDim, true>;
  using Many = MatrixTile<T, kDim, false>;
  const AttentionPlan plan(context, params, {Few::kRows, Few::kKeys}, {Many::kRows, Many::kKeys});
  RunTasks<Few>(context, params, plan, kFewRows);
  RunTasks<Many>(context, params, plan, kManyRows);
  const MergeParts<T> merge(params, plan);
  Launch(context, merge.grid(), merge);
}

void PagedAttention(const Context& context, const AttentionParams& params) {
  const int64_t dim = std::max(params.keys.dim, params.values.dim);
  WithDataType(params.dtype, [&](auto type) {
    using T = decltype(type);
    if (dim <= 64) return Run<T, 64>(context, params);
    (dim <= 128 ? Run<T, 128> : Run<T, 256>)(context, params);
  });
}

const Offered<AttentionParams, PagedAttention> kOffered;

}  // namespace
}  // namespace ferrule::gpu
