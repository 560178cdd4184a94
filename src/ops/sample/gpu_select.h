// Finds where the top-k or the top-p of a row ends, by radix selection: each pass over the row makes
// a histogram of one more byte of the logits that are still in doubt.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/gpu/cluster.h"
#include "backends/gpu/scan.h"
#include "ops/sample/gpu_row.h"

namespace ferrule::gpu {

template <class T>
class Selector {
  static constexpr int kDigitBits = 8;
  static constexpr int kBins = 1 << kDigitBits;
  // Most logits fall in a few bins, and atomics on one word take turns.
  static constexpr int kCopies = 16;

  struct Choice {
    uint32_t digit;
    uint64_t wanted;  // Of that bin.
  };

 public:
  struct Shared {
    uint32_t low[kBins][kCopies];  // GPUs have no 64-bit addition in shared memory.
    uint32_t high[kBins][kCopies];
    uint64_t of_block[2][kBins];  // Passes take these in turn, as other blocks read them.
    uint64_t of_cluster[kBins];
    Choice choice;
  };

  // `own_largest` is the calling thread's largest logit.
  FERRULE_DEVICE Selector(const LogitRow<T>& row, float own_largest, const Grid& grid, Shared& shared)
      : row_(row), own_largest_(own_largest), grid_(grid), shared_(shared) {}

  // The fewest of the logits that `within` keeps that measure share_of(their total), or more. Every
  // thread of the cluster calls it. One with a measure of 0 is never chosen.
  template <class Measure, class ShareOf>
  FERRULE_DEVICE Cut Select(Cut within, const Measure& measure, const ShareOf& share_of) {
    if (passes_ == 0) Clear();
    uint32_t prefix = 0;
    uint64_t wanted = 0;
#pragma unroll 1
    for (int shift = 32 - kDigitBits; shift >= kUnusedBits; shift -= kDigitBits) {
      const auto add = [&](float logit, const auto& amount) {
        const uint32_t rank = RankOf(logit) >> shift;
        if (rank >> kDigitBits == prefix) Add(rank % kBins, amount());
      };
      if (RankOf(own_largest_) >> shift >> kDigitBits >= prefix && own_largest_ > within.value) {
        row_.ForEachOwn([&](float logit) {
          if (logit > within.value) add(logit, [&] { return measure(logit); });
        });
      }
      if (row_.first() == 0 && threadIdx.x == 0)
        add(within.value, [&] { return within.ties * measure(within.value); });
      Total();
      Choose([&](uint64_t total) { return shift == 32 - kDigitBits ? share_of(total) : wanted; });
      prefix = prefix << kDigitBits | shared_.choice.digit;
      wanted = shared_.choice.wanted;
    }
    const float value = LogitOf(prefix << kUnusedBits);
    return {value, static_cast<uint32_t>(CeilDiv(wanted, measure(value)))};
  }

 private:
  // Of a widened logit, in whole bytes.
  static constexpr int kUnusedBits = 32 - (std::is_same_v<T, Half> ? 24 : 8 * sizeof(T));
  static constexpr uint32_t kSign = 0x80000000;

  // In the order of the logits, with both zeros alike.
  FERRULE_DEVICE static uint32_t RankOf(float logit) {
    const uint32_t bits = __float_as_uint(logit);
    return (bits & kSign) != 0 ? -bits : bits | kSign;
  }
  FERRULE_DEVICE static float LogitOf(uint32_t rank) {
    return __uint_as_float((rank & kSign) != 0 ? rank ^ kSign : -rank);
  }

  FERRULE_DEVICE void Clear() {
    for (int i = threadIdx.x; i < kBins * kCopies; i += grid_.threads)
      shared_.low[i / kCopies][i % kCopies] = shared_.high[i / kCopies][i % kCopies] = 0;
    __syncthreads();
  }

  FERRULE_DEVICE void Add(int bin, uint64_t amount) {
    const int copy = threadIdx.x % kCopies;
    const auto low = static_cast<uint32_t>(amount);
    const auto high = static_cast<uint32_t>((amount + atomicAdd(&shared_.low[bin][copy], low)) >> 32);
    if (high != 0) atomicAdd(&shared_.high[bin][copy], high);
  }

  // Adds up the cluster's histograms, and clears this block's.
  FERRULE_DEVICE void Total() {
    uint64_t* of_block = shared_.of_block[passes_++ % 2];
    __syncthreads();
    for (int bin = threadIdx.x; bin < kBins; bin += grid_.threads) {
      uint64_t sum = 0;
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        const int copy = (i + bin / 2) % kCopies;  // Each lane in a bank of its own.
        sum += uint64_t{shared_.high[bin][copy]} << 32 | shared_.low[bin][copy];
        shared_.low[bin][copy] = shared_.high[bin][copy] = 0;
      }
      of_block[bin] = sum;
    }
    const int blocks = grid_.cluster_blocks;
    ClusterBarrier(blocks);
    for (int bin = threadIdx.x; bin < kBins; bin += grid_.threads) {
      uint64_t sum = 0;
      for (int block = 0; block < blocks; ++block) sum += ReadInBlock(of_block[bin], block, blocks);
      shared_.of_cluster[bin] = sum;
    }
    __syncthreads();
  }

  // The first warp finds the bin where the measure, counted from the top, reaches what is wanted.
  template <class WantedOf>
  FERRULE_DEVICE void Choose(const WantedOf& wanted_of) {
    constexpr int kOwnBins = kBins / kLanes;
    if (threadIdx.x < kLanes) {
      const uint32_t top = kBins - 1 - threadIdx.x * kOwnBins;
      uint64_t own = 0;
#pragma unroll
      for (int i = 0; i < kOwnBins; ++i) own += shared_.of_cluster[top - i];
      const auto scan = Scan<uint64_t, 1>::OfWarp({{own}});
      const uint64_t wanted = wanted_of(scan.total[0]);
      uint64_t above = scan.before[0];
#pragma unroll
      for (int i = 0; i < kOwnBins; ++i) {
        const uint64_t through = above + shared_.of_cluster[top - i];
        if (above < wanted && wanted <= through) shared_.choice = {top - i, wanted - above};
        above = through;
      }
    }
    __syncthreads();
  }

  const LogitRow<T>& row_;
  float own_largest_;
  const Grid& grid_;
  Shared& shared_;
  int passes_ = 0;
};

}  // namespace ferrule::gpu
