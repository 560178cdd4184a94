// From weighted sums over some of a query's keys to its result.
#pragma once

#include <algorithm>

#include "backends/gpu/fragment.h"
#include "backends/gpu/team.h"
#include "ops/paged_attention/gpu_plan.h"

namespace ferrule::gpu {

// What to subtract before the exponential, given the largest score. Hidden ones then give 0.
FERRULE_DEVICE float BaseOf(float largest) { return largest == -INFINITY ? 0 : largest; }

// One pack of one query's sums.
struct Partial {
  static constexpr int kWidth = Schedule::kPackValues;

  struct alignas(kAccessBytes) Values : Array<float, kWidth> {};

  FERRULE_DEVICE static Partial Load(const Schedule& schedule, int64_t index, int pack) {
    return {schedule.partial_denominators[index], *ValuesIn(schedule, index, pack)};
  }

  FERRULE_DEVICE void Store(const Schedule& schedule, int64_t index, int pack) const {
    if (pack == 0) schedule.partial_denominators[index] = denominator;
    *ValuesIn(schedule, index, pack) = values;
  }

  FERRULE_DEVICE void RaiseTo(float largest) {
    const float factor = Vendor::Exp2(denominator.largest - BaseOf(largest));
    denominator = {largest, denominator.sum * factor};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] *= factor;
  }

  FERRULE_DEVICE void Add(Partial other) {
    RaiseTo(Max(denominator.largest, other.denominator.largest));
    other.RaiseTo(denominator.largest);
    denominator.sum += other.denominator.sum;
    values += other.values;
  }

  template <class T>
  FERRULE_DEVICE void Finish(const AttentionParams& params, int64_t token, int64_t head,
                             int pack) const {
    const float gain = denominator.sum == 0 ? 0 : Vendor::Reciprocal(denominator.sum);
    Array<float, kWidth> result;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) result[i] = values[i] * gain;
    const int first = pack * kWidth;
    const Operand out = {params.out.data, params.dtype, params.out.stride};
    Fragment<T, kWidth / kPerAccess<T>>::From(result).Store(
        Along(out, params.out.Offset(token, head), first, kPerAccess<T>),
        FirstOf<kWidth>(params.values.dim - first));
    if (pack == 0 && params.lse.data != nullptr) {
      reinterpret_cast<float*>(params.lse.data)[params.lse.Offset(token, head)] =
          (denominator.largest + log2f(denominator.sum)) * kLn2;
    }
  }

  Denominator denominator = {-INFINITY, 0};
  Values values = {};

 private:
  static constexpr float kLn2 = 0.693147181F;

  FERRULE_DEVICE static Values* ValuesIn(const Schedule& schedule, int64_t index, int pack) {
    return reinterpret_cast<Values*>(schedule.partial_values) + index * schedule.packs + pack;
  }
};

// A team merges one head of one token. Its threads take the parts in turn.
template <class T>
class MergeParts : public KernelDefaults {
 public:
  using Sums = Array<float, Partial::kWidth + 1>;
  using Largest = Array<float, 2>;  // Teams keep packs apart only if there is more than one line.

  struct Shared {
    Largest largest[kMostThreads];
    Sums sums[kMostThreads];
  };

  MergeParts(const AttentionParams& params, const AttentionPlan& plan)
      : params_(params),
        schedule_(plan.schedule()),
        heads_(params.heads),
        teams_(TeamsFor(params, plan)),
        grid_(teams_.GridOf(params.tokens * params.heads)) {
    // Most tokens of a long prompt need no merging, and a block for each would cost microseconds.
    grid_.blocks = std::min<int64_t>(grid_.blocks, 1024);
  }

  Grid grid() const { return grid_; }

  __device__ void operator()(int64_t block, Shared& shared) const {
    const int64_t tokens = schedule_.counts->split_tokens;
    const int pack = teams_.Across();
    for (; teams_.FirstIndex(block) < tokens * params_.heads; block += grid_.blocks) {
      const Division own = heads_.Divide(teams_.Index(block));
      const bool exists = own.quotient < tokens && pack < schedule_.packs;
      const SplitToken split = exists ? schedule_.split_tokens[own.quotient] : SplitToken{};
      Partial partial;
#pragma unroll 4
      for (int64_t part = teams_.Along(); part < split.parts; part += teams_.along()) {
        const int64_t index = (split.first_partial + part) * params_.heads + own.remainder;
        partial.Add(Partial::Load(schedule_, index, pack));
      }
      Reduce(partial, shared);
      if (exists && teams_.Along() == 0)
        partial.Finish<T>(params_, split.token, own.remainder, pack);
    }
  }

 private:
  static Teams TeamsFor(const AttentionParams& params, const AttentionPlan& plan) {
    constexpr int kPartsEach = 4;
    const int across = 1 << CeilLog2(plan.schedule().packs);
    const int64_t parts =
        std::max(plan.bounds(kFewRows).most_partials, plan.bounds(kManyRows).most_partials) /
        params.tokens;
    return {across, std::clamp<int64_t>(parts / kPartsEach, 2, kMostThreads / across)};
  }

  FERRULE_DEVICE void Reduce(Partial& partial, Shared& shared) const {
    const Largest own = Largest::Filled(partial.denominator.largest);
    partial.RaiseTo(teams_.Reduce<Maximum>(own, shared.largest)[0]);
    Sums sums;
    sums[Partial::kWidth] = partial.denominator.sum;
#pragma unroll
    for (int i = 0; i < Partial::kWidth; ++i) sums[i] = partial.values[i];
    sums = teams_.Reduce<Sum>(sums, shared.sums);
    partial.denominator.sum = sums[Partial::kWidth];
#pragma unroll
    for (int i = 0; i < Partial::kWidth; ++i) partial.values[i] = sums[i];
  }

  AttentionParams params_;
  Schedule schedule_;
  Divisor heads_;
  Teams teams_;
  Grid grid_;
};

}  // namespace ferrule::gpu
