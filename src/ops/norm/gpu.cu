// A team holds its row in registers and reads it once. A row too wide for a block is read again for
// each step. The backward launch keeps each row's normaliser, for the sums over rows that follow.
#include <algorithm>
#include <optional>
#include <type_traits>

#include "backends/gpu/kernel.h"
#include "backends/gpu/row_sums.h"
#include "ops/norm/norm.h"

namespace ferrule::gpu {
namespace {

using Sums = NormBackwardParams::Sums;

constexpr int kBlockThreads = 512;
// Backward holds two tensors, and four packs of 16-bit elements from each would spill.
template <class T, bool kBackward>
constexpr int kPacksHeld = kBackward && sizeof(T) == 2 ? 2 : 4;

template <class T, bool kBackward, bool kWide>
class NormKernel {
 public:
  static constexpr int kMostThreads = kBlockThreads;
  using One = Array<float, 1>;

  // Reductions take these in turn, so that one is read while the other is written.
  struct Shared {
    One partials[2][kMostThreads / kLanes];
  };

  NormKernel(const NormParams& params, Normaliser* normalisers)
      : params_(params),
        rows_(params.rows),
        teams_(1, std::min<int64_t>(CeilDiv<int64_t>(params.length, kSize), kMostThreads)),
        segment_length_(teams_.along() * kSize),
        normalisers_(normalisers) {}

  Grid grid() const { return teams_.GridOf(params_.rows.count); }

  __device__ void operator()(int64_t block, Shared& shared) const {
    Row row(*this, teams_.Index(block), shared);
    const Normaliser normaliser = Measure(row);
    if constexpr (kBackward) {
      Differentiate(row, normaliser);
    } else {
      row.Sweep([&] {
        Values values = Normalised(row, normaliser);
        row.ForColumns(params_.weight, [&](int i, float weight) { values[i] *= weight; });
        row.ForColumns(params_.bias, [&](int i, float bias) { values[i] += bias; });
        Packs::From(values).Store(row.Place(NormParams::kOut), row.exists);
      });
    }
  }

 private:
  static constexpr int kPacks = kWide ? 1 : kPacksHeld<T, kBackward>;
  static constexpr int kWidth = kPerAccess<T>;
  static constexpr int kSize = kPacks * kWidth;
  using Packs = Fragment<T, kPacks>;
  using Values = Array<float, kSize>;

  // The calling thread's part of one segment of its row.
  struct Row {
    FERRULE_DEVICE Row(const NormKernel& owner, int64_t row, Shared& memory)
        : kernel(owner), shared(memory), index(row) {
      kernel.rows_.Locate(kernel.params_.rows, row, starts);
      if (!kBackward && kernel.params_.adds) {
        LoadEachSegment([&] { Add(); });
      } else if (!kWide) {
        Load(0);
      }
    }

    FERRULE_DEVICE void Load(int64_t segment_start) {
      const NormParams& params = kernel.params_;
      first = segment_start + kernel.teams_.Along() * kWidth;
      const int64_t left = index < params.rows.count ? params.length - first : 0;
      const auto room = static_cast<int>(Clamp<int64_t>(left, 0, kernel.segment_length_));
      exists = 0;
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack)
        exists |= FirstOf<kWidth>(room - pack * step()) << (pack * kWidth);
      x = Packs::Load(Place(NormParams::kX), exists);
      if constexpr (kBackward) grad_out = Packs::Load(Place(NormParams::kGradOut), exists);
    }

    // A thread reads back only the sums that it stored itself.
    FERRULE_DEVICE void Add() {
      auto sums = Packs::Load(Place(NormParams::kOut), exists).template As<float>();
      const Values residual = x.template As<float>();
#pragma unroll
      for (int i = 0; i < kSize; ++i) sums[i] += residual[i];
      x = Packs::From(sums);
      x.Store(Place(NormParams::kX), exists);
    }

    template <class Body>
    FERRULE_DEVICE void LoadEachSegment(const Body& body) {
      int64_t start = 0;
#pragma unroll 1
      do {
        Load(start);
        body();
      } while (kWide && (start += kernel.segment_length_) < kernel.params_.length);
    }

    // Calls `body` with each segment in turn. A row of one is in the registers already.
    template <class Body>
    FERRULE_DEVICE void Sweep(const Body& body) {
      if constexpr (kWide) {
        LoadEachSegment(body);
      } else {
        body();
      }
    }

    template <class Op>
    FERRULE_DEVICE float Reduce(float own) {
      return kernel.teams_.template Reduce<Op>(One{{own}}, shared.partials[turn ^= 1])[0];
    }

    FERRULE_DEVICE float Mean(float own_sum) { return Reduce<Sum>(own_sum) * kernel.params_.share; }

    FERRULE_DEVICE int step() const { return kernel.teams_.along() * kWidth; }

    FERRULE_DEVICE Placement Place(NormParams::Role role) const {
      return Along(kernel.params_.operands[role], starts[role], first, step());
    }

    // Calls use(i, value) for the weight's or bias's elements, if there is one.
    template <class Use>
    FERRULE_DEVICE void ForColumns(const Operand& operand, const Use& use) const {
      if (operand.data != nullptr)
        ForEachOfAnyType<T, kPacks>(operand.dtype, Along(operand, 0, first, step()), exists, use);
    }

    const NormKernel& kernel;
    Shared& shared;
    int64_t index;
    int64_t starts[NormParams::kRoles];
    int64_t first;
    Mask exists;
    Packs x;
    Packs grad_out;
    int turn = 0;
  };

  FERRULE_DEVICE static float Total(const Values& values) { return Fold<Sum, 1>(values)[0]; }

  FERRULE_DEVICE Normaliser Measure(Row& row) const {
    Normaliser normaliser = {1, 0, 0, 1};
    if constexpr (!std::is_same_v<T, Half>) {  // f16's squares always fit.
      float largest = 0;
      row.Sweep([&] {
        const Values x = row.x.template As<float>();
#pragma unroll
        for (int i = 0; i < kSize; ++i) largest = Max(largest, fabsf(x[i]));
      });
      normaliser.scale = Normaliser::ScaleFor(row.template Reduce<Maximum>(largest));
    }
    if (params_.centres) {
      RunningSum<float, 1> sum;
      row.Sweep([&] { sum.Add(0, Total(Normalised(row, normaliser))); });
      normaliser.centre = row.Mean(sum.sum[0]);
    }
    RunningSum<float, 2> sums;
    row.Sweep([&] {
      Values deviations = Normalised(row, normaliser);
      if (params_.centres) {
        ZeroAllBut(row.exists, deviations);
        sums.Add(0, Total(deviations));
      }
#pragma unroll
      for (int i = 0; i < kSize; ++i) deviations[i] *= deviations[i];
      sums.Add(1, Total(deviations));
    });
    const float residue = params_.centres ? row.Mean(sums.sum[0]) : 0;
    normaliser.Finish(params_, residue, row.Mean(sums.sum[1]));
    return normaliser;
  }

  FERRULE_DEVICE static Values Normalised(const Row& row, const Normaliser& normaliser) {
    Values values = row.x.template As<float>();
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = normaliser(values[i]);
    return values;
  }

  FERRULE_DEVICE Values Weighted(const Row& row) const {
    Values values = row.grad_out.template As<float>();
    row.ForColumns(params_.weight, [&](int i, float weight) { values[i] *= weight; });
    return values;
  }

  // With n the normalised x and h = grad_out * weight, dx = (h - mean(h) - n * mean(h * n)) /
  // deviation.
  FERRULE_DEVICE void Differentiate(Row& row, const Normaliser& normaliser) const {
    if (normalisers_ != nullptr && teams_.Along() == 0 && row.index < params_.rows.count) {
      normalisers_[row.index] = normaliser;
    }
    RunningSum<float, 2> sums;
    row.Sweep([&] {
      Values h = Weighted(row);
      sums.Add(0, Total(h));
      const Values n = Normalised(row, normaliser);
#pragma unroll
      for (int i = 0; i < kSize; ++i) h[i] = (row.exists >> i & 1) ? h[i] * n[i] : 0;
      sums.Add(1, Total(h));
    });
    const float of_h = params_.centres ? row.Mean(sums.sum[0]) : 0;
    const float of_hn = row.Mean(sums.sum[1]);
    row.Sweep([&] {
      Values h = Weighted(row);
      const Values n = Normalised(row, normaliser);
#pragma unroll
      for (int i = 0; i < kSize; ++i)
        h[i] = (h[i] - of_h - n[i] * of_hn) * normaliser.gain * normaliser.scale;
      Packs::From(h).Store(row.Place(NormParams::kOut), row.exists);
    });
  }

  NormParams params_;
  RowFinder<NormParams::kRoles> rows_;
  Teams teams_;
  int segment_length_;
  Normaliser* normalisers_;
};

template <class T, bool kBackward>
void LaunchRows(const Context& context, const NormParams& params, Normaliser* normalisers) {
  const auto launch = [&](const auto& kernel) { Launch(context, kernel.grid(), kernel); };
  if (params.length > kBlockThreads * kPacksHeld<T, kBackward> * kPerAccess<T>)
    return launch(NormKernel<T, kBackward, true>(params, normalisers));
  launch(NormKernel<T, kBackward, false>(params, normalisers));
}

// The weight's terms are grad_out * n. With no normalisers they are the bias's, grad_out alone.
template <class T>
struct ColumnTerms {
  static constexpr int kWidth = kPerAccess<T>;

  FERRULE_DEVICE Array<float, kWidth> operator()(const int64_t (&offsets)[Sums::kOffsets],
                                                 int64_t first, Mask exists) const {
    const auto load = [&](const Operand& operand, int64_t offset, Mask wanted) {
      return Fragment<T, 1>::Load(Along(operand, offset, first, 0), wanted);
    };
    const auto incoming = load(grad_out, offsets[NormParams::kGradOut], exists);
    const auto inputs = load(x, offsets[NormParams::kX], normalisers != nullptr ? exists : 0);
    auto values = incoming.template As<float>();
    if (normalisers == nullptr) return values;
    const Normaliser normaliser = normalisers[offsets[Sums::kNumber]];
    const auto unscaled = inputs.template As<float>();
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] *= normaliser(unscaled[i]);
    return values;
  }

  Operand x;
  Operand grad_out;
  const Normaliser* normalisers;
};

template <class T>
void Backward(const Context& context, const NormBackwardParams& params) {
  using Summing = RowSumsKernel<NormParams::kRoles, float, kPerAccess<T>, ColumnTerms<T>>;
  const NormParams& norm = params.norm;
  const Scratch scratch(
      context, params.grad_weight.data != nullptr ? norm.rows.count * sizeof(Normaliser) : 0);
  std::optional<RowSums<Summing>> sums[2];
  for (const Sums* target : {&params.grad_weight, &params.grad_bias}) {
    if (target->data == nullptr) continue;
    const bool of_bias = target == &params.grad_bias;
    const ColumnTerms<T> terms = {norm.operands[NormParams::kX],
                                  norm.operands[NormParams::kGradOut],
                                  of_bias ? nullptr : scratch.As<Normaliser>()};
    sums[of_bias].emplace(context, Summing(*target, terms));
  }
  LaunchRows<T, true>(context, norm, scratch.As<Normaliser>());
  for (auto& sum : sums) {
    if (sum) sum->Run();
  }
}

void Norm(const Context& context, const NormParams& params) {
  WithDataType(params.operands[NormParams::kX].dtype,
               [&](auto type) { LaunchRows<decltype(type), false>(context, params, nullptr); });
}

void NormBackward(const Context& context, const NormBackwardParams& params) {
  WithDataType(params.norm.operands[NormParams::kX].dtype,
               [&](auto type) { Backward<decltype(type)>(context, params); });
}

const Offered<NormParams, Norm> kForward;
const Offered<NormBackwardParams, NormBackward> kBackward;

}  // namespace
}  // namespace ferrule::gpu
