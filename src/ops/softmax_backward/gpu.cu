// One launch gives dx. If an addend's gradient is wanted it also keeps each row's sum(y * g), from
// which another makes dx again, unrounded, and sums it.
#include <optional>

#include "backends/gpu/kernel.h"
#include "backends/gpu/row_sums.h"
#include "ops/softmax/gpu_lines.h"
#include "ops/softmax_backward/softmax_backward.h"

namespace ferrule::gpu {
namespace {

using Addend = SoftmaxBackwardParams::Addend;

template <class Number>
FERRULE_DEVICE Number GainOf(const Dropout& dropout) {
  return dropout.active ? static_cast<Number>(dropout.scale) : 1;
}

template <class Tile>
struct GradientKernel : LinesKernel<Tile> {
  using Base = LinesKernel<Tile>;
  using Base::params;
  using Base::stage;
  using typename Base::Lines;
  using typename Base::Number;
  using Packs = Fragment<typename Tile::Element, Tile::kPacks>;

  __device__ void operator()(int64_t block, typename Base::Shared& shared) const {
    const Seat seat = this->SeatIn(block);
    const Tile tile(params, this->rows, this->plan, seat);
    const Packs saved = Packs::Load(tile.Place(SoftmaxParams::kProbabilities), tile.visible());
    const Packs incoming = Packs::Load(tile.Place(SoftmaxParams::kOut), tile.visible());
    Mask kept = ~Mask{0};
    if constexpr (Tile::kLines == 1) {
      if (params.dropout.active) kept = tile.Kept();
    }
    auto values = incoming.template As<Number>();
    if (kept != ~Mask{0}) ZeroAllBut(kept, values);
    const auto y = saved.template As<Number>();

    Lines dot;
    if (stage == Stage::kFinish) {
      dot = this->Merged(seat).sum;
    } else {
      auto products = values;
#pragma unroll
      for (int i = 0; i < Tile::kSize; ++i) products[i] *= params.logarithm ? 1 : y[i];
      dot = this->teams.template Reduce<Sum>(Fold<Sum, Tile::kLines>(products), shared.sums);
      // With equal maxima, segments merge as a plain sum.
      if (auto* own = this->ToPublish(shared)) *own = {Lines::Filled(0), dot};
    }
    if (stage == Stage::kMeasure) return this->EndMeasuring(block, shared);
    if constexpr (Vendor::kHasClusters) {
      if (stage == Stage::kCluster) dot = this->MergeCluster(shared).sum;
    }
    if (dots != nullptr && seat.taken && seat.first_step == 0) dots[seat.tile] = dot[0];
    if (params.operands[SoftmaxParams::kInput].data == nullptr) return;

    const auto gain = GainOf<Number>(params.dropout);
    if (params.logarithm) {
#pragma unroll
      for (int i = 0; i < Tile::kSize; ++i) values[i] -= Exp(y[i]) * dot[i % Tile::kLines];
    } else {
#pragma unroll
      for (int i = 0; i < Tile::kSize; ++i)
        values[i] = y[i] * (values[i] - dot[i % Tile::kLines]) * gain;
    }
    if (tile.visible() != tile.exists()) ZeroAllBut(tile.visible(), values);
    Packs::From(values).Store(tile.Place(SoftmaxParams::kInput), tile.exists());
  }

  Number* dots;
};

template <class T>
struct GradientTerms {
  using Number = Arithmetic<T>;
  static constexpr int kWidth = kPerAccess<T>;

  FERRULE_DEVICE Array<Number, kWidth> operator()(const int64_t (&offsets)[Addend::kOffsets],
                                                  int64_t first, Mask exists) const {
    const auto load = [&](const Operand& operand, int64_t offset) {
      return Fragment<T, 1>::Load(
          {operand.data, offset + first * operand.stride, 0, operand.stride}, exists);
    };
    const auto saved = load(probabilities, offsets[SoftmaxParams::kProbabilities]);
    const auto incoming = load(grad_out, offsets[SoftmaxParams::kOut]);
    const int64_t row = offsets[Addend::kNumber];
    const Number dot = dots[row];
    const Mask kept = dropout.active ? Kept(row * length + first) : exists;
    auto values = incoming.template As<Number>();
    ZeroAllBut(kept, values);
    const auto y = saved.template As<Number>();
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = y[i] * (values[i] - dot) * GainOf<Number>(dropout);
    return values;
  }

  // Packs follow the addend's columns here, so one may straddle two packs of draws.
  FERRULE_DEVICE Mask Kept(uint64_t index) const {
    if (length % kWidth == 0) return KeptElements<1, kWidth>(dropout, index, 0);
    return KeptElements<2, kWidth>(dropout, index - index % kWidth, kWidth) >> index % kWidth;
  }

  Operand probabilities;
  Operand grad_out;
  int64_t length;
  Dropout dropout;
  const Number* dots;
};

template <class Tile>
void RunLines(const Context& context, const SoftmaxParams& lines, typename Tile::Number* dots) {
  LaunchLines(context, GradientKernel<Tile>{ShareLines<GradientKernel<Tile>>(lines), dots});
}

template <class T>
void RunWithType(const Context& context, const SoftmaxBackwardParams& params) {
  using Number = Arithmetic<T>;
  constexpr int kPacks = kPacksIn32Registers<T>;
  const SoftmaxParams& lines = params.lines;
  const Scratch scratch(context, params.addend_count > 0 ? lines.rows.count * sizeof(Number) : 0);
  auto* dots = scratch.As<Number>();
  const GradientTerms<T> terms = {lines.operands[SoftmaxParams::kProbabilities],
                                  lines.operands[SoftmaxParams::kOut], lines.length, lines.dropout,
                                  dots};
  using Summing = RowSumsKernel<SoftmaxParams::kRoles, Number, kPerAccess<T>, GradientTerms<T>>;
  std::optional<RowSums<Summing>> sums[2];
  for (int i = 0; i < params.addend_count; ++i)
    sums[i].emplace(context, Summing(params.addends[i], terms));

  if (params.has_rows()) {
    auto* run = IsNarrow<T>(lines, kPacks) ? RunLines<RowTile<T, kPacksInNarrowRows, 512>>
                                           : RunLines<RowTile<T, kPacks, 512>>;
    if (LinesAreColumns(lines, SoftmaxParams::kInput)) run = RunLines<ColumnTile<T, kPacks>>;
    run(context, lines, dots);
  }
  for (auto& sum : sums) {
    if (sum) sum->Run();
  }
}

void SoftmaxBackward(const Context& context, const SoftmaxBackwardParams& params) {
  const DType dtype = params.lines.operands[SoftmaxParams::kOut].dtype;
  if (dtype == FERRULE_F64) return RunWithType<double>(context, params);
  WithDataType(dtype, [&](auto type) { RunWithType<decltype(type)>(context, params); });
}

const Offered<SoftmaxBackwardParams, SoftmaxBackward> kOffered;

}  // namespace
}  // namespace ferrule::gpu
