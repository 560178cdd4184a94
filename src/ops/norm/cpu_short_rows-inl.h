// Norms of rows so short that a vector holds several.
#if defined(FERRULE_NORM_CPU_SHORT_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_NORM_CPU_SHORT_ROWS_INL_H_
#undef FERRULE_NORM_CPU_SHORT_ROWS_INL_H_
#else
#define FERRULE_NORM_CPU_SHORT_ROWS_INL_H_
#endif

#include <algorithm>
#include <bit>
#include <limits>

#include "backends/cpu/parallel.h"
#include "backends/cpu/row_blocks.h"
#include "backends/cpu/widen-inl.h"
#include "ops/norm/cpu_writes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

class ShortRows {
 public:
  static constexpr int64_t kAtOnce = 2048;  // Elements.

  explicit ShortRows(const NormParams& params)
      : params_(params), steps_(std::bit_width<uint32_t>(params.length - 1)) {
    const auto length = hn::Set(d, static_cast<float>(params.length));
    const auto lanes = hn::Iota(d, 0);
    const auto first = hn::Mul(hn::Floor(hn::Div(lanes, length)), length);
    const auto column = hn::Sub(lanes, first);
    first_ = IndicesOf(first);
    for (int i = 0; i < steps_; ++i) {
      const auto distance = hn::Set(d, static_cast<float>(1 << i));
      further_[i] = IndicesOf(hn::Min(hn::Add(lanes, distance), hn::Set(d, kFloats - 1)));
      is_in_row_[i] = hn::Lt(hn::Add(column, distance), length);
    }
    const auto in_each_row = [&](const Operand& operand, float if_absent) FERRULE_INLINE {
      if (operand.data == nullptr) return hn::Set(d, if_absent);
      HWY_ALIGN float values[2 * kFloats];
      WidenRow(RowOf(operand, 0), params.length, values);
      return hn::TableLookupLanes(hn::Load(d, values), IndicesOf(column));
    };
    weight_ = in_each_row(params.weight, 1);
    bias_ = in_each_row(params.bias, 0);
  }

  template <class T>
  HWY_NOINLINE void Run(const RowBlocks<NormParams::kRoles>::Block& block) const {
    const int64_t length = params_.length;
    const int64_t count = block.rows * length;
    const auto rows_of = [&](int role) {
      return RowOf(params_.operands[role], block.offsets[role], params_.rows.inner().strides[role]);
    };
    const Matrix given_x = rows_of(NormParams::kX);
    const Matrix given_out = rows_of(NormParams::kOut);
    HWY_ALIGN T packed[2][kAtOnce + kFloats];
    const Matrix x = {reinterpret_cast<std::byte*>(packed[0]), given_x.dtype, length, 1};
    const Matrix out = {reinterpret_cast<std::byte*>(packed[1]), given_x.dtype, length, 1};
    hwy::ZeroBytes<kFloats * sizeof(T)>(packed[0] + count);
    cpu::CopyMatrix(given_x, x, block.rows, length);
    if (params_.adds) {
      cpu::CopyMatrix(given_out, out, block.rows, length);
      AddOutToX<T>({.x = x, .g = x, .out = out, .rows = 1, .length = count}, 0);
      cpu::CopyMatrix(x, given_x, block.rows, length);
    }
    Normalise(packed[0], count, packed[1]);
    cpu::CopyMatrix(out, given_out, block.rows, length);
  }

 private:
  // The rows follow each other with no gap. Both arrays have room for a vector more.
  template <class T>
  HWY_INLINE void Normalise(const T* x, int64_t count, T* out) const {
    const int64_t step = kFloats / params_.length * params_.length;
    const bool centres = params_.centres;
    const bool small_rows_matter = params_.eps < kNegligibleEps;
    const auto usual_eps = hn::Set(d, static_cast<float>(params_.eps));
    for (int64_t i = 0; i < count; i += step) {
      auto v = LoadWide(d, x + i);
      auto eps = usual_eps;
      if (HWY_UNLIKELY(small_rows_matter ||
                       !hn::AllFalse(d, hn::Gt(hn::Mul(v, v), hn::Set(d, kMostSquare))))) {
        Rescale(v, eps, small_rows_matter);
      }
      if (centres) {
        v = hn::Sub(v, hn::TableLookupLanes(v, first_));  // Exactly, where the mean is large.
        v = hn::Sub(v, Mean(v));
      }
      const auto n = hn::Div(v, hn::Sqrt(hn::Add(Mean(hn::Mul(v, v)), eps)));
      StoreNarrow(d, centres ? hn::MulAdd(n, weight_, bias_) : hn::Mul(n, weight_), out + i);
    }
  }

  static constexpr Floats d = {};
  using Indices = decltype(hn::IndicesFromVec(d, hn::Zero(hn::RebindToSigned<Floats>())));
  static constexpr int kMostSteps = 3;
  // Beside a larger eps, a square that vanishes would not have counted.
  static constexpr double kNegligibleEps = 0x1p-60;

  static HWY_INLINE Indices IndicesOf(FloatVector lanes) {
    return hn::IndicesFromVec(d, hn::ConvertTo(hn::RebindToSigned<Floats>(), lanes));
  }

  // Each lane receives its own row's.
  HWY_INLINE FloatVector Mean(FloatVector v) const {
    if (steps_ == 0) return v;
    for (int i = 0; i < steps_; ++i)
      v = hn::MaskedAddOr(v, is_in_row_[i], v, hn::TableLookupLanes(v, further_[i]));
    return hn::Mul(hn::TableLookupLanes(v, first_), hn::Set(d, params_.share));
  }

  // Other rows keep their bits.
  HWY_INLINE void Rescale(FloatVector& v, FloatVector& eps, bool small_rows_matter) const {
    const auto mean_square = Mean(hn::Mul(v, v));
    const auto scale = [&](hn::Mask<Floats> rows, double factor) FERRULE_INLINE {
      const double least = params_.eps > 0 ? std::numeric_limits<float>::min() : 0;
      v = hn::MaskedMulOr(v, rows, v, hn::Set(d, static_cast<float>(factor)));
      eps = hn::IfThenElse(
          rows, hn::Set(d, static_cast<float>(std::max(params_.eps * factor * factor, least))),
          eps);
    };
    scale(hn::Gt(mean_square, hn::Set(d, kMostSquare)), 0x1p-80);
    if (small_rows_matter) scale(hn::Lt(mean_square, hn::Set(d, kLeastSquare)), 0x1p80);
  }

  Indices first_;
  Indices further_[kMostSteps];
  FloatVector weight_;
  FloatVector bias_;
  hn::Mask<Floats> is_in_row_[kMostSteps];
  const NormParams& params_;
  int steps_;
};

inline void NormaliseShortRows(const Context& context, const NormParams& params) {
  const ShortRows rows(params);
  const RowBlocks<NormParams::kRoles> blocks(params.rows, ShortRows::kAtOnce / params.length);
  Team team(context, {.items = blocks.count(), .item_cost = ShortRows::kAtOnce});
  team.Run([&](Worker& worker) HWY_ATTR {
    WithDataType(params.operands[NormParams::kX].dtype, [&]<class T>(T) FERRULE_INLINE {
      worker.ForEachItem([&](int64_t index) HWY_ATTR { rows.Run<T>(blocks[index]); });
    });
  });
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
