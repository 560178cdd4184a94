// The vendor's BLAS multiplies. An operand in a layout that it cannot take goes through scratch,
// and a bias is written first, for the product to be added to.
#include <algorithm>
#include <climits>
#include <optional>

#include "backends/gpu/blas.h"
#include "backends/gpu/divisor.h"
#include "backends/gpu/fragment.h"
#include "backends/gpu/kernel.h"
#include "core/error.h"
#include "ops/linear/linear.h"

namespace ferrule::gpu {
namespace {

// One operand's rows.
struct Matrix {
  Matrix(const Operand& values, int64_t count, int64_t row_stride, int64_t columns)
      : operand(values), length(columns) {
    rows.AddOuter({count, {row_stride}});
  }

  Matrix(const Operand& values, const LinearParams& params, int role, int64_t columns)
      : operand(values), length(columns) {
    for (int axis = 0; axis < params.rows.rank; ++axis)
      rows.AddOuter({params.rows.axes[axis].length, {params.rows.axes[axis].strides[role]}});
  }

  // As BLAS sees it, for which a dense row is a column.
  std::optional<Gemm::Matrix> ForBlas() const {
    if (rows.rank > 1) return std::nullopt;
    const int64_t row_stride = rows.count == 1 ? length : rows.inner().strides[0];
    const auto lines = [&](int64_t leading, int64_t least, bool transposed) {
      const Gemm::Matrix matrix = {operand.data, operand.dtype, static_cast<int>(leading),
                                   transposed};
      return leading >= least && leading <= INT_MAX ? std::optional(matrix) : std::nullopt;
    };
    if (operand.stride == 1 && row_stride >= length) return lines(row_stride, length, false);
    if (row_stride == 1 || rows.count == 1) return lines(operand.stride, rows.count, true);
    return std::nullopt;
  }

  Operand operand;
  Rows<1> rows;
  int64_t length;
};

// From any floating type, or from zeros if there is no data.
template <class T>
class Convert : public KernelDefaults {
 public:
  Convert(const Matrix& from, const Matrix& to)
      : from_(from),
        to_(to),
        from_rows_(from.rows),
        to_rows_(to.rows),
        row_threads_(CeilDiv<int64_t>(to.length, kWidth)) {}

  int64_t threads() const { return to_.rows.count * row_threads_.value(); }

  __device__ void operator()(int64_t block, Shared& /*shared*/) const {
    const Division own = row_threads_.Divide(ThreadInGrid(block));
    if (own.quotient >= to_.rows.count) return;
    const int64_t first = own.remainder * kWidth;
    const Mask exists = FirstOf<kWidth>(to_.length - first);
    const auto place = [&](const Matrix& matrix, const RowFinder<1>& finder) {
      int64_t start[1];
      finder.Locate(matrix.rows, own.quotient, start);
      return Along(matrix.operand, start[0], first, 0);
    };
    Array<float, kWidth> values = {};
    if (from_.operand.data != nullptr) {
      ForEachOfAnyType<T, 1>(from_.operand.dtype, place(from_, from_rows_), exists,
                             [&](int i, float value) { values[i] = value; });
    }
    Fragment<T, 1>::From(values).Store(place(to_, to_rows_), exists);
  }

 private:
  static constexpr int kWidth = kPerAccess<T>;

  Matrix from_;
  Matrix to_;
  RowFinder<1> from_rows_;
  RowFinder<1> to_rows_;
  Divisor row_threads_;
};

void Copy(const Context& context, const Matrix& from, const Matrix& to) {
  WithDataType(to.operand.dtype,
               [&](auto type) { LaunchThreads(context, Convert<decltype(type)>(from, to)); });
}

// A matrix itself if BLAS can take it as it lies, and otherwise scratch of its shape.
class Staged {
 public:
  Staged(const Context& context, const Matrix& given, bool serves, DType dtype)
      : row_stride_(RoundUp<int64_t>(given.length, kAccessBytes / SizeOf(dtype))),
        scratch_(context, serves ? 0 : given.rows.count * row_stride_ * SizeOf(dtype)),
        matrix_(serves ? given
                       : Matrix({scratch_.As<std::byte>(), dtype, 1}, given.rows.count, row_stride_,
                                given.length)),
        is_copy_(!serves) {}

  Staged(const Context& context, const Matrix& given)
      : Staged(context, given, given.ForBlas().has_value(), given.operand.dtype) {}

  const Matrix& matrix() const { return matrix_; }
  bool is_copy() const { return is_copy_; }
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): it is dense where it did not serve.
  Gemm::Matrix ForBlas() const { return *matrix_.ForBlas(); }

 private:
  int64_t row_stride_;
  Scratch scratch_;
  Matrix matrix_;
  bool is_copy_;
};

void Linear(const Context& context, const LinearParams& params) {
  const Matrix x(params.x, params, LinearParams::kX, params.depth);
  const Matrix out(params.out, params, LinearParams::kOut, params.columns);
  const Matrix weight(params.weight, params.columns, params.weight_row_stride, params.depth);
  const Matrix bias(params.bias, params.rows.count, 0, params.columns);
  if (params.depth == 0) return Copy(context, bias, out);
  constexpr int64_t kMostLength = INT_MAX / kAccessBytes * kAccessBytes;
  if (const int64_t most = std::max({params.rows.count, params.columns, params.depth});
      most > kMostLength) {
    Refuse(FERRULE_UNSUPPORTED, "x or weight has ", most, " rows or columns, expected at most ",
           kMostLength, " on a GPU");
  }

  // A bias of another type must not be rounded before it is added.
  const bool has_bias = params.bias.data != nullptr;
  const DType sums_type =
      has_bias && params.bias.dtype != params.x.dtype ? FERRULE_F32 : params.x.dtype;
  const auto direct = out.ForBlas();
  const Blas blas(context);
  const Staged inputs(context, x);
  const Staged weights(context, weight);
  const Staged sums(context, out, direct && !direct->transposed && sums_type == params.x.dtype,
                    sums_type);

  if (inputs.is_copy()) Copy(context, x, inputs.matrix());
  if (weights.is_copy()) Copy(context, weight, weights.matrix());
  if (has_bias) Copy(context, bias, sums.matrix());
  Gemm::Matrix transposed_weights = weights.ForBlas();
  transposed_weights.transposed = !transposed_weights.transposed;
  blas.Multiply({static_cast<int>(params.columns), static_cast<int>(params.rows.count),
                 static_cast<int>(params.depth), transposed_weights, inputs.ForBlas(),
                 sums.ForBlas(), has_bias});
  if (sums.is_copy()) Copy(context, sums.matrix(), out);
}

const Offered<LinearParams, Linear> kOffered;

}  // namespace
}  // namespace ferrule::gpu
