// Norms of rows so short that a vector holds several.
#if defined(FERRULE_NORM_CPU_SHORT_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_NORM_CPU_SHORT_ROWS_INL_H_
#undef FERRULE_NORM_CPU_SHORT_ROWS_INL_H_
#else
#define FERRULE_NORM_CPU_SHORT_ROWS_INL_H_
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "backends/cpu/parallel.h"
#include "backends/cpu/row_sums.h"
#include "backends/cpu/widen-inl.h"
#include "ops/norm/cpu_writes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

class ShortRows {
 public:
  static constexpr int64_t kAtOnce = 2048;  // Elements.

  explicit ShortRows(const NormParams& params)
      : eps_(hn::Set(d, static_cast<float>(params.eps))),
        params_(params),
        step_(kFloats / params.length * params.length),
        rounds_(std::bit_width<uint32_t>(params.length - 1)),
        centres_(params.centres),
        small_rows_matter_(params.eps < kNegligibleEps) {
    const auto length = hn::Set(d, static_cast<float>(params.length));
    const auto lanes = hn::Iota(d, 0);
    const auto first = hn::Mul(hn::Floor(hn::Div(lanes, length)), length);
    const auto column = hn::Sub(lanes, first);
    first_ = IndicesOf(first);
    for (int i = 0; i < rounds_; ++i) {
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

  using Block = RowBlocks<NormParams::kRoles>::Block;
  // For the weight's gradient and then the bias's, a sum for each lane.
  using LaneSums = std::array<double, 2 * kFloats>;

  template <class T>
  HWY_NOINLINE void Normalise(const Block& block) const {
    Packed<T> x(params_, block, NormParams::kX);
    Packed<T> out(params_, block, NormParams::kOut);
    const int64_t count = block.rows * params_.length;
    x.Read();
    if (params_.adds) {
      out.Read();
      AddOutToX<T>({.x = x.own, .g = x.own, .out = out.own, .rows = 1, .length = count}, 0);
      x.Write();
    }
    for (int64_t i = 0; i < count; i += step_) {
      const auto n = Measure(LoadWide(d, x.values + i)).n;
      StoreNarrow(d, centres_ ? hn::MulAdd(n, weight_, bias_) : hn::Mul(n, weight_),
                  out.values + i);
    }
    out.Write();
  }

  template <class T>
  HWY_NOINLINE void Differentiate(const Block& block, LaneSums& totals) const {
    Packed<T> x(params_, block, NormParams::kX);
    Packed<T> g(params_, block, NormParams::kGradOut);
    Packed<T> out(params_, block, NormParams::kOut);
    const int64_t count = block.rows * params_.length;
    x.Read();
    g.Read();
    const hn::Repartition<double, Floats> wide;
    hn::Vec<decltype(wide)> sums[4];
    for (int i = 0; i < 4; ++i) sums[i] = hn::LoadU(wide, totals.data() + i * kFloats / 2);
    const auto add = [&](int first, FloatVector terms) FERRULE_INLINE {
      sums[first] = hn::Add(sums[first], hn::PromoteLowerTo(wide, terms));
      sums[first + 1] = hn::Add(sums[first + 1], hn::PromoteUpperTo(wide, terms));
    };
    for (int64_t i = 0; i < count; i += step_) {
      const auto [n, gain, scale] = Measure(LoadWide(d, x.values + i));
      const auto grad = LoadWide(d, g.values + i);
      const auto h = hn::Mul(grad, weight_);
      const auto dx = hn::NegMulAdd(n, Mean(hn::Mul(h, n)), centres_ ? hn::Sub(h, Mean(h)) : h);
      StoreNarrow(d, hn::Mul(hn::Mul(dx, gain), scale), out.values + i);
      const auto exists = hn::FirstN(d, std::min(step_, count - i));
      add(0, hn::IfThenElseZero(exists, hn::Mul(grad, n)));
      if (centres_) add(2, hn::IfThenElseZero(exists, grad));
    }
    for (int i = 0; i < 4; ++i) hn::StoreU(sums[i], wide, totals.data() + i * kFloats / 2);
    out.Write();
  }

 private:
  // A block's rows with no gap between them, and room for a vector more.
  template <class T>
  struct Packed {
    Packed(const NormParams& params, const Block& block, int role)
        : given(
              RowOf(params.operands[role], block.offsets[role], params.rows.inner().strides[role])),
          own{reinterpret_cast<std::byte*>(values), given.dtype, params.length, 1},
          rows(block.rows) {}

    void Read() {
      hwy::ZeroBytes<kFloats * sizeof(T)>(values + rows * own.row_stride);
      cpu::CopyMatrix(given, own, rows, own.row_stride);
    }
    void Write() const { cpu::CopyMatrix(own, given, rows, own.row_stride); }

    HWY_ALIGN T values[kAtOnce + kFloats];
    Matrix given;
    Matrix own;
    int64_t rows;
  };

  // n is x, less its mean, times `scale` and `gain`.
  struct Measured {
    FloatVector n;
    FloatVector gain;
    FloatVector scale;
  };

  static constexpr Floats d = {};
  using Indices = decltype(hn::IndicesFromVec(d, hn::Zero(hn::RebindToSigned<Floats>())));
  static constexpr int kMostRounds = 3;
  // Beside a larger eps, a square that vanishes would not have counted.
  static constexpr double kNegligibleEps = 0x1p-60;

  static HWY_INLINE Indices IndicesOf(FloatVector lanes) {
    return hn::IndicesFromVec(d, hn::ConvertTo(hn::RebindToSigned<Floats>(), lanes));
  }

  // Each lane receives its own row's.
  HWY_INLINE FloatVector Mean(FloatVector v) const {
    if (rounds_ == 0) return v;
    for (int i = 0; i < rounds_; ++i)
      v = hn::MaskedAddOr(v, is_in_row_[i], v, hn::TableLookupLanes(v, further_[i]));
    return hn::Mul(hn::TableLookupLanes(v, first_), hn::Set(d, params_.share));
  }

  HWY_INLINE Measured Measure(FloatVector v) const {
    const auto one = hn::Set(d, 1);
    auto scale = one;
    auto eps = eps_;
    const bool is_extreme =
        small_rows_matter_ || !hn::AllFalse(d, hn::Gt(hn::Mul(v, v), hn::Set(d, kMostSquare)));
    if (HWY_UNLIKELY(is_extreme)) {  // Other rows keep their bits.
      const auto mean_square = Mean(hn::Mul(v, v));
      scale =
          hn::IfThenElse(hn::Gt(mean_square, hn::Set(d, kMostSquare)), hn::Set(d, 0x1p-70F), one);
      if (small_rows_matter_)
        scale = hn::IfThenElse(hn::Lt(mean_square, hn::Set(d, kLeastSquare)), hn::Set(d, 0x1p80F),
                               scale);
      v = hn::Mul(v, scale);
      eps = hn::Mul(hn::Mul(eps, scale), scale);
    }
    if (centres_) {
      v = hn::Sub(v, hn::TableLookupLanes(v, first_));  // Exactly, where the mean is large.
      v = hn::Sub(v, Mean(v));
    }
    const auto variance = Mean(hn::Mul(v, v));
    if (HWY_UNLIKELY(is_extreme)) {  // In a constant row only eps counts, and it may have vanished.
      const auto is_constant = hn::Eq(variance, hn::Zero(d));
      eps = hn::IfThenElse(is_constant, eps_, eps);
      scale = hn::IfThenElse(is_constant, one, scale);
    }
    const auto gain = hn::Div(one, hn::Sqrt(hn::Add(variance, eps)));
    return {hn::Mul(v, gain), gain, scale};
  }

  Indices first_;
  Indices further_[kMostRounds];
  FloatVector weight_;
  FloatVector bias_;
  FloatVector eps_;
  hn::Mask<Floats> is_in_row_[kMostRounds];
  const NormParams& params_;
  int64_t step_;  // The elements of the whole rows in a vector.
  int rounds_;    // Of a sum.
  bool centres_;
  bool small_rows_matter_;
};

inline void NormaliseShortRows(const Context& context, const NormParams& params) {
  const ShortRows rows(params);
  const RowBlocks<NormParams::kRoles> blocks(params.rows, ShortRows::kAtOnce / params.length);
  Team team(context, {.items = blocks.count(), .item_cost = ShortRows::kAtOnce});
  team.Run([&](Worker& worker) HWY_ATTR {
    WithDataType(params.operands[NormParams::kX].dtype, [&]<class T>(T) FERRULE_INLINE {
      worker.ForEachItem([&](int64_t index) HWY_ATTR { rows.Normalise<T>(blocks[index]); });
    });
  });
}

// Chunks depend on the shape alone, and merge in order.
inline void DifferentiateShortRows(const Context& context, const NormBackwardParams& params) {
  constexpr int64_t kMostChunks = 32;
  const NormParams& norm = params.norm;
  const ShortRows rows(norm);
  const RowBlocks<NormParams::kRoles> blocks(norm.rows, ShortRows::kAtOnce / norm.length);
  const int64_t chunks = std::min(blocks.count(), kMostChunks);
  ShortRows::LaneSums sums[kMostChunks];
  Team team(context, {.items = chunks,
                      .item_cost = CeilDiv(blocks.count(), kMostChunks) * ShortRows::kAtOnce});
  team.Run([&](Worker& worker) HWY_ATTR {
    WithDataType(norm.operands[NormParams::kX].dtype, [&]<class T>(T) FERRULE_INLINE {
      worker.ForEachItem([&](int64_t chunk) HWY_ATTR {
        ShortRows::LaneSums own = {};
        for (int64_t i = blocks.count() * chunk / chunks; i < blocks.count() * (chunk + 1) / chunks;
             ++i)
          rows.Differentiate<T>(blocks[i], own);
        sums[chunk] = own;
      });
    });
  });
  for (const auto* target : {&params.grad_weight, &params.grad_bias}) {
    if (target->data == nullptr) continue;
    double columns[kSumsMultiple] = {};
    for (const auto& chunk : std::span(sums, chunks)) {
      const double* lanes = chunk.data() + (target == &params.grad_bias ? kFloats : 0);
      for (int lane = 0; lane < kFloats; ++lane) columns[lane % norm.length] += lanes[lane];
    }
    cpu::StoreRounded({reinterpret_cast<std::byte*>(columns), FERRULE_F64, 0, 1},
                      RowOf(target->operand(), 0), 1, norm.length);
  }
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
