#include <type_traits>

#include "backends/gpu/dropout.h"
#include "backends/gpu/kernel.h"
#include "backends/gpu/seed.h"
#include "ops/softmax/gpu_lines.h"

namespace ferrule::gpu {
namespace {

// kFused adds the mask, bias and dropout. In the others the input and output may differ in type,
// and the tile's is then the input's, or double if either is. One kernel for both would spill.
enum class Form : uint8_t { kPlain, kLogarithm, kFused };

template <class Tile, Form kForm>
struct SoftmaxKernel : LinesKernel<Tile> {
  static constexpr bool kFused = kForm == Form::kFused;
  static constexpr bool kLogarithm = kForm == Form::kLogarithm;
  using Base = LinesKernel<Tile>;
  using Base::params;
  using Base::stage;
  using Base::teams;
  using typename Base::Lines;
  using typename Base::Number;
  using T = typename Tile::Element;
  using Values = typename Tile::Values;
  template <class Stored>
  using Packs = Fragment<Stored, Tile::kPacks, Tile::kWidth>;
  static constexpr int kLines = Tile::kLines;

  __device__ void operator()(int64_t block, typename Base::Shared& shared) const {
    const Seat seat = this->SeatIn(block);
    const Tile tile(params, this->rows, this->plan, seat);
    Values values = Load(tile);

    Lines maximum;
    if (stage == Stage::kFinish) {
      maximum = this->Merged(seat).maximum;
    } else {
      maximum = teams.template Reduce<Maximum>(Fold<Maximum, kLines>(values), shared.maxima);
      if (auto* own = this->ToPublish(shared)) own->maximum = maximum;
    }
#pragma unroll
    for (int i = 0; i < Tile::kSize; ++i) values[i] -= Reference(maximum[i % kLines]);
    const Values weights = Exponentials(values);
    Lines sum = Fold<Sum, kLines>(weights);
    if constexpr (!kLogarithm) values = weights;

    if (stage == Stage::kFinish) {
      sum = this->Merged(seat).sum;
    } else {
      sum = teams.template Reduce<Sum>(sum, shared.sums);
      if (auto* own = this->ToPublish(shared)) own->sum = sum;
    }
    if (stage == Stage::kMeasure) return this->EndMeasuring(block, shared);

    Lines factor = Lines::Filled(kLogarithm ? 0 : 1);
    if constexpr (Vendor::kHasClusters) {
      if (stage == Stage::kCluster) {
        const auto total = this->MergeCluster(shared);
        const Lines own = shared.published[teams.Across()].maximum;
        sum = total.sum;
#pragma unroll
        for (int i = 0; i < kLines; ++i) factor[i] = own[i] - Reference(total.maximum[i]);
        if constexpr (!kLogarithm) factor = Exponentials(factor);
      }
    }
    if constexpr (kLogarithm) {
#pragma unroll
      for (int i = 0; i < kLines; ++i) factor[i] -= Log(sum[i]);
#pragma unroll
      for (int i = 0; i < Tile::kSize; ++i) values[i] += factor[i % kLines];
    } else {
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        factor[i] = params.zero_masked_rows && sum[i] == 0 ? 0 : factor[i] * (1 / sum[i]);
      }
#pragma unroll
      for (int i = 0; i < Tile::kSize; ++i) values[i] *= factor[i % kLines];
    }
    Store(tile, values);
  }

  template <int kSize>
  FERRULE_DEVICE static Array<Number, kSize> Exponentials(Array<Number, kSize> values) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = Exp(values[i]);
    return values;
  }

  FERRULE_DEVICE Values Load(const Tile& tile) const {
    const auto load = [&](auto type) {
      const Mask wanted = kForm == Form::kPlain ? tile.visible() : tile.exists();
      using Stored = decltype(type);
      return Packs<Stored>::Load(tile.Place(SoftmaxParams::kInput), wanted, MinusInfinity<Stored>())
          .template As<Number>();
    };
    if constexpr (kFused) {
      Values scores = load(T{});
      Add(tile, SoftmaxParams::kMask, scores);
      Add(tile, SoftmaxParams::kBias, scores);
      return scores;
    } else if constexpr (std::is_same_v<T, double>) {
      return WithFloatingType(params.operands[SoftmaxParams::kInput].dtype, load);
    } else {
      return load(T{});
    }
  }

  FERRULE_DEVICE void Add(const Tile& tile, SoftmaxParams::Role role, Values& scores) const {
    if (params.operands[role].data == nullptr) return;
    ForEachOfAnyType<T, Tile::kPacks>(params.operands[role].dtype, tile.Place(role), tile.exists(),
                                      [&](int i, Number addend) { scores[i] += addend; });
  }

  FERRULE_DEVICE void Store(const Tile& tile, Values& probabilities) const {
    const auto store = [&](auto type, SoftmaxParams::Role role) {
      if constexpr (sizeof type <= sizeof(Number)) {
        Packs<decltype(type)>::From(probabilities).Store(tile.Place(role), tile.exists());
      }
    };
    if constexpr (kFused) {
      if (params.operands[SoftmaxParams::kProbabilities].data != nullptr) {
        store(T{}, SoftmaxParams::kProbabilities);
      }
      if (params.dropout.active) Drop(tile, probabilities);
      store(T{}, SoftmaxParams::kOut);
    } else {
      // Hidden columns are 0 even in a row of NaN.
      if (!kLogarithm && tile.visible() != tile.exists()) ZeroAllBut(tile.visible(), probabilities);
      WithFloatingType(params.operands[SoftmaxParams::kOut].dtype,
                       [&](auto type) { store(type, SoftmaxParams::kOut); });
    }
  }

  // A dropped NaN stays NaN, as in PyTorch, unless all is dropped.
  FERRULE_DEVICE void Drop(const Tile& tile, Values& values) const {
    const auto scale = static_cast<Number>(params.dropout.scale);
    if (scale == 0) return ZeroAllBut(0, values);
    const Mask kept = tile.Kept();
#pragma unroll
    for (int i = 0; i < Tile::kSize; ++i) values[i] *= (kept >> i & 1) ? scale : 0;
  }
};

template <class Tile, Form kForm>
void Run(const Context& context, const SoftmaxParams& params) {
  using Kernel = SoftmaxKernel<Tile, kForm>;
  Kernel kernel = {ShareLines<Kernel>(params)};
  Dropout& dropout = kernel.params.dropout;
  const ReplaySafeSeed seed(context, dropout.fresh, dropout.seed.value);
  if (dropout.fresh) dropout.seed.address = seed.address();
  LaunchLines(context, kernel);
}

template <class T, int kPacks, Form kForm>
void RunRows(const Context& context, const SoftmaxParams& params) {
  // 1024 threads have 64 registers each, which is all that the plain f32 arithmetic needs.
  constexpr int kThreads = kForm == Form::kFused || std::is_same_v<T, double> ? 512 : 1024;
  if (IsNarrow<T>(params, kPacks))
    return Run<RowTile<T, kPacksInNarrowRows, kThreads>, kForm>(context, params);
  Run<RowTile<T, kPacks, kThreads>, kForm>(context, params);
}

bool IsFused(const SoftmaxParams& params) {
  return params.dropout.active || params.operands[SoftmaxParams::kMask].data != nullptr ||
         params.operands[SoftmaxParams::kBias].data != nullptr ||
         params.operands[SoftmaxParams::kProbabilities].data != nullptr;
}

template <class T, Form kForm>
void RunOnAnyAxis(const Context& context, const SoftmaxParams& params) {
  if (LinesAreColumns(params, SoftmaxParams::kOut))
    return Run<ColumnTile<T, kPacksIn32Registers<T>>, kForm>(context, params);
  RunRows<T, kPacksIn32Registers<T>, kForm>(context, params);
}

template <class T>
void RunWithType(const Context& context, const SoftmaxParams& params) {
  if (IsFused(params)) return RunRows<T, 4, Form::kFused>(context, params);
  if (params.logarithm) return RunOnAnyAxis<T, Form::kLogarithm>(context, params);
  RunOnAnyAxis<T, Form::kPlain>(context, params);
}

void Softmax(const Context& context, const SoftmaxParams& params) {
  const DType input = params.operands[SoftmaxParams::kInput].dtype;
  if (input == FERRULE_F64 || params.operands[SoftmaxParams::kOut].dtype == FERRULE_F64) {
    return RunWithType<double>(context, params);
  }
  WithDataType(input, [&](auto type) { RunWithType<decltype(type)>(context, params); });
}

const Offered<SoftmaxParams, Softmax> kOffered;

}  // namespace
}  // namespace ferrule::gpu
