// Matrix products. Each sum is exact, and then rounded to f32 and to the output's type.
#include <optional>

#include "executor.h"

using namespace acl_double;

namespace {

// The vendor reads a matrix where it lies if it is dense or transposed, and otherwise copies it.
aclTensor Matrices(Operands& given, In handle, int64_t rank) {
  const uint64_t before = given.workspace_bytes;
  aclTensor x = given.Input(handle);
  Require(x.rank() == rank && x.Is(kFloats), "a matrix has the wrong rank or type");
  if (x.WithAxisLast(rank - 2).IsDense()) given.workspace_bytes = before;
  return x;
}

Work Product(Operands& given, int64_t rank, In a, In b, Out out, int8_t math,
             const std::optional<aclTensor>& bias = {}) {
  const aclTensor left = Matrices(given, a, rank);
  const aclTensor right = Matrices(given, b, rank).WithAxisLast(rank - 2);
  const aclTensor result = given.Output(out);
  const int64_t depth = left.shape.back();
  const int64_t rows = left.shape[rank - 2];
  const int64_t columns = right.shape[rank - 2];
  Shape shape = left.shape;
  shape.back() = columns;
  Require(right.shape.back() == depth && (rank == 2 || right.shape[0] == left.shape[0]) &&
              result.shape == shape && result.IsDense(),
          "the shapes must fit, and out be dense");
  Require(right.dtype == left.dtype && result.dtype == left.dtype &&
              (!bias || bias->dtype == left.dtype),
          "mixed types would all be converted to the widest");
  Require(math == 0 || (math == 4 && rank == 2 && left.dtype == ACL_FLOAT),
          "any other cubeMathType loses digits, or is not documented");
  const auto shifts = bias ? std::optional(bias->Broadcast(shape)) : std::nullopt;
  return [=] {
    const std::vector<float> x = left.Read<float>();
    const std::vector<float> y = right.Read<float>();
    auto sums = shifts ? shifts->Read<float>() : std::vector<float>(result.count());
    for (int64_t i = 0; i < result.count(); ++i) {
      const float* row = &x[i / columns * depth];
      const float* column = &y[(i / columns / rows * columns + i % columns) * depth];
      double total = sums[i];
      for (int64_t k = 0; k < depth; ++k) total += double{row[k]} * column[k];
      sums[i] = static_cast<float>(total);
    }
    result.Write(sums);
  };
}

}  // namespace

ACL_DOUBLE_DEFINE(Mm, In a, In b, Out out, int8_t math) {
  return FirstPhase(__func__, workspace_bytes, executor,
                    [&](Operands& given) { return Product(given, 2, a, b, out, math); });
}

ACL_DOUBLE_DEFINE(BatchMatMul, In a, In b, Out out, int8_t math) {
  return FirstPhase(__func__, workspace_bytes, executor,
                    [&](Operands& given) { return Product(given, 3, a, b, out, math); });
}

ACL_DOUBLE_DEFINE(Addmm, In bias, In a, In b, Number beta, Number alpha, Out out, int8_t math) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    Require(given.Value(beta).As<float>() == 1 && given.Value(alpha).As<float>() == 1,
            "the double has only factors of 1");
    return Product(given, 2, a, b, out, math, given.Input(bias));
  });
}
