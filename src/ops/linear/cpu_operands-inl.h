// How linear's kernels find their operands and write their results.
#if defined(FERRULE_LINEAR_CPU_OPERANDS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_LINEAR_CPU_OPERANDS_INL_H_
#undef FERRULE_LINEAR_CPU_OPERANDS_INL_H_
#else
#define FERRULE_LINEAR_CPU_OPERANDS_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/parallel.h"
#include "backends/cpu/widen-inl.h"
#include "ops/linear/linear.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

inline constexpr int64_t kMostColumns = kStagedElements;  // In one item.

HWY_INLINE Matrix RowOf(const LinearParams& params, LinearParams::Role role, int64_t row) {
  int64_t offsets[LinearParams::kRoles];
  params.rows.Locate(row, offsets);
  return cpu::RowOf(role == LinearParams::kX ? params.x : params.out, offsets[role],
                    params.rows.inner().strides[role]);
}

inline Matrix WeightOf(const LinearParams& params) {
  return cpu::RowOf(params.weight, 0, params.weight_row_stride);
}

// As the transpose of an [in, out] matrix has. Such a weight is nearly a panel already.
inline bool HasDenseColumns(const LinearParams& params) {
  return params.weight.stride != 1 && params.weight_row_stride == 1;
}

// The length that cuts `depth` most evenly into slices of about `most` at most, in whole spans.
inline int64_t SliceOf(int64_t depth, int64_t most) {
  depth = std::max<int64_t>(depth, 1);
  return RoundUp(CeilDiv(depth, CeilDiv(depth, most)), 2 * kFloats);
}

// Some of the result's columns, and their bias.
template <class T>
class Columns {
 public:
  Columns(const LinearParams& params, int64_t start, int64_t most)
      : first(start), count(std::min(most, params.columns - start)), params_(params) {
    if (params.bias.data != nullptr) {
      WidenRow(cpu::RowOf(params.bias, first * params.bias.stride), count, bias_);
    } else {
      ForEachSpan(Floats(), 0, count, [&](auto span) FERRULE_INLINE {
        StorePair(Floats(), {hn::Zero(Floats()), hn::Zero(Floats())}, bias_ + span.begin);
      });
    }
  }

  HWY_NOINLINE void Write(int64_t first_row, int64_t rows, const float* sums, int64_t pitch) const {
    const Floats d;
    const auto biased = [&](int64_t row, int64_t i) FERRULE_INLINE {
      return hn::Add(hn::Load(d, sums + row * pitch + i), hn::Load(d, bias_ + i));
    };
    if (params_.rows.rank == 1 && params_.out.stride == 1) {
      const Matrix out = RowOf(params_, LinearParams::kOut, first_row).At(0, first);
      ForEachSpan(d, 0, count, [&](auto span) FERRULE_INLINE {
        for (int64_t row = 0; row < rows; ++row) {
          span.Store({biased(row, span.begin), biased(row, span.begin + kFloats)}, out.Row<T>(row));
        }
      });
      return;
    }
    for (int64_t row = 0; row < rows; ++row) {
      NarrowRow<T>(RowOf(params_, LinearParams::kOut, first_row + row).At(0, first), count,
                   [&](int64_t i) FERRULE_INLINE { return biased(row, i); });
    }
  }

  const int64_t first;
  const int64_t count;

 private:
  const LinearParams& params_;
  HWY_ALIGN float bias_[kMostColumns];
};

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
