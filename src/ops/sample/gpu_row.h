// A row of logits, shared by a cluster's warps in order. Each pass reads it again, from the cache.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/gpu/fragment.h"
#include "ops/sample/sample.h"

namespace ferrule::gpu {

template <class T>
class LogitRow {
 public:
  static constexpr int kWidth = kPerAccess<T>;
  static constexpr int kStep = kLanes * kWidth;  // A pack for each lane.

  // The warp's logits are the `span` from `first`.
  FERRULE_DEVICE LogitRow(const SampleParams& params, int64_t start, int first, int span)
      : logits_(params.operands[SampleParams::kLogits]),
        start_(start),
        first_(first),
        end_(Min(first + span, static_cast<int>(params.vocabulary))) {}

  FERRULE_DEVICE int first() const { return first_; }
  FERRULE_DEVICE int end() const { return end_; }

  // The calling lane's part of some steps, from the one at `index`. Past the end it is -inf.
  template <int kSteps>
  FERRULE_DEVICE Array<float, kSteps * kWidth> Load(int index) const {
    const int own = OwnIndex(index);
    Mask exists = 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      exists |= FirstOf<kWidth>(end_ - own - step * kStep) << (step * kWidth);
    return Fragment<T, kSteps>::Load(Along(logits_, start_, own, kStep), exists, MinusInfinity<T>())
        .template As<float>();
  }

  FERRULE_DEVICE static int OwnIndex(int index) { return index + threadIdx.x % kLanes * kWidth; }

  template <class Visit>
  FERRULE_DEVICE void ForEachOwn(const Visit& visit) const {
    constexpr int kSteps = 16 / kWidth;
#pragma unroll 1
    for (int index = first_; index < end_; index += kSteps * kStep) {
      const auto logits = Load<kSteps>(index);
#pragma unroll
      for (int i = 0; i < kSteps * kWidth; ++i) visit(logits[i]);
    }
  }

 private:
  const Operand& logits_;
  int64_t start_;
  int first_;
  int end_;
};

// The measure of top-k: every logit counts as 1.
struct Counting {
  FERRULE_DEVICE uint64_t operator()(float /*logit*/) const { return 1; }
};

// The measure of top-p and of the draw. The largest logit may be infinite.
struct Weighing {
  FERRULE_DEVICE uint64_t operator()(float logit) const {
    constexpr auto kWhole = static_cast<float>(uint64_t{1} << SampleParams::kWeightBits);
    return static_cast<uint64_t>(Exp(logit == largest ? 0 : (logit - largest) * gain) * kWhole);
  }

  float largest;
  float gain;
};

// Keeps the logits above `value`, and the first `ties` that equal it.
struct Cut {
  float value;
  uint32_t ties;
};

}  // namespace ferrule::gpu
