// Threads that reduce together: part of a warp, a warp, or a block.
//
// A team is a rectangle. Its `across` neighbours hold different lines, and `along` threads share
// each line. For a row, across is 1.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/gpu/divisor.h"
#include "backends/gpu/numbers.h"

namespace ferrule::gpu {

struct Maximum {
  template <class T>
  FERRULE_DEVICE static T Combine(T a, T b) {
    return Max(a, b);
  }
  static constexpr float kOfNothing = -INFINITY;
};

struct Sum {
  template <class T>
  FERRULE_DEVICE static T Combine(T a, T b) {
    return a + b;
  }
  static constexpr float kOfNothing = 0;
};

// Reduces a thread's own values, of which value i belongs to line i % kLines. By halves, so that a
// sum's error grows only with the logarithm of their number.
template <class Op, int kLines, class T, int kSize>
FERRULE_DEVICE Array<T, kLines> Fold(const Array<T, kSize>& values) {
  if constexpr (kSize == kLines) {
    return values;
  } else {
    Array<T, kSize / 2> halved;
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) {
      const int first = i / kLines * 2 * kLines + i % kLines;
      halved[i] = Op::Combine(values[first], values[first + kLines]);
    }
    return Fold<Op, kLines>(halved);
  }
}

// Kahan's summation, for any number of terms.
template <class Number, int kLines>
struct RunningSum {
  FERRULE_DEVICE void Add(int line, Number term) {
    term -= excess[line];
    const Number total = sum[line] + term;
    const Number error = (total - sum[line]) - term;
    excess[line] = error < INFINITY && error > -INFINITY ? error : 0;  // An infinite sum stays so.
    sum[line] = total;
  }

  Array<Number, kLines> sum = {};
  Array<Number, kLines> excess = {};
};

class Teams {
 public:
  // `across` is a power of two. `along` is rounded up, so that teams fill warps or warps fill
  // teams.
  Teams(int across, int64_t along) : across_shift_(CeilLog2(across)) {
    const auto wanted = static_cast<int>(across * along);
    size_shift_ = CeilLog2(wanted);
    size_ = wanted <= kLanes ? 1 << size_shift_ : RoundUp(wanted, kLanes);
    per_block_shift_ = wanted <= kLanes ? CeilLog2(kSharedBlockThreads) - size_shift_ : 0;
  }

  Grid GridOf(int64_t teams) const {
    return {CeilDiv<int64_t>(teams, 1 << per_block_shift_), size_ << per_block_shift_};
  }

  FERRULE_HOST_DEVICE int across() const { return 1 << across_shift_; }
  FERRULE_HOST_DEVICE int along() const { return size_ >> across_shift_; }

  // The calling thread's team, and its place there. The last block's teams may be past the count.
  FERRULE_DEVICE int64_t FirstIndex(int64_t block) const { return block << per_block_shift_; }
  FERRULE_DEVICE int64_t Index(int64_t block) const {
    return FirstIndex(block) + (threadIdx.x >> size_shift_);
  }
  FERRULE_DEVICE int Across() const { return threadIdx.x & (across() - 1); }
  FERRULE_DEVICE int Along() const {
    return (threadIdx.x & ((1 << size_shift_) - 1)) >> across_shift_;
  }

  // A warp's lanes that share a line: the calling thread's place among them, and their number.
  FERRULE_DEVICE int AlongInWarp() const { return (threadIdx.x % kLanes) >> across_shift_; }
  FERRULE_DEVICE int along_in_warp() const { return kLanes >> across_shift_; }

  // Gives every thread its lines' totals, in an order that the shape alone decides. The whole block
  // calls it. `shared` has `across` entries a warp, and is in use until the next barrier.
  template <class Op, class T, int kLines>
  FERRULE_DEVICE Array<T, kLines> Reduce(Array<T, kLines> lines, Array<T, kLines>* shared) const {
    lines = ReduceInWarp<Op>(lines);
    if (size_ <= kLanes) return lines;
    if (AlongInWarp() == 0) shared[(threadIdx.x / kLanes << across_shift_) + Across()] = lines;
    __syncthreads();
    // Every warp finishes for itself, which saves a second barrier.
    lines = Array<T, kLines>::Filled(Op::kOfNothing);
#pragma unroll 1
    for (int entry = threadIdx.x % kLanes; entry < size_ / kLanes << across_shift_;
         entry += kLanes) {
      const Array<T, kLines> of_warp = shared[entry];
#pragma unroll
      for (int i = 0; i < kLines; ++i) lines[i] = Op::Combine(lines[i], of_warp[i]);
    }
    return ReduceInWarp<Op>(lines);
  }

  template <class Op, class T, int kLines>
  FERRULE_DEVICE Array<T, kLines> ReduceInWarp(Array<T, kLines> lines) const {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      if (distance >= size_ || (kLines > 1 && distance < across())) continue;
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        lines[i] = Op::Combine(lines[i], Vendor::ShuffleXor(lines[i], distance));
      }
    }
    return lines;
  }

 private:
  static constexpr int kSharedBlockThreads = 128;  // A block of teams no larger than a warp.

  int across_shift_;
  int size_;
  int size_shift_;
  int per_block_shift_;
};

}  // namespace ferrule::gpu
