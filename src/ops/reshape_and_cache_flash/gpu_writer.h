#pragma once

#include <algorithm>
#include <type_traits>

#include "backends/gpu/divisor.h"
#include "backends/gpu/fp8.h"
#include "backends/gpu/fragment.h"
#include "backends/gpu/index_flag.h"
#include "backends/gpu/runtime.h"
#include "ops/reshape_and_cache_flash/reshape_and_cache_flash.h"

namespace ferrule::gpu {

// A thread writes 16 bytes of one head to each cache. `Stored` is T itself, or fp8's uint8_t.
template <class T, class Stored>
class CacheWrite : public KernelDefaults {
 public:
  CacheWrite(const Context& context, const CacheWriteParams& params)
      : params_(params),
        flag_(context),
        head_threads_(AtLeastOne(
            CeilDiv<int64_t>(std::max(params.sides[0].dim, params.sides[1].dim), kWidth))),
        heads_(AtLeastOne(params.sides[0].heads)),
        block_size_(AtLeastOne(params.block_size)) {}

  int64_t threads() const { return params_.tokens * heads_.value() * head_threads_.value(); }

  __device__ void operator()(int64_t block, Shared& /*shared*/) const {
    Write(ThreadInGrid(block), [](int64_t /*token*/) { return true; });
  }

  template <class IsWanted>
  FERRULE_DEVICE void Write(int64_t thread, const IsWanted& is_wanted) const {
    const Division in_head = head_threads_.Divide(thread);
    const Division in_token = heads_.Divide(in_head.quotient);
    const int64_t token = in_token.quotient;
    const int64_t head = in_token.remainder;
    const int64_t first = in_head.remainder * kWidth;
    if (token >= params_.tokens) return;

    // The data is asked for while the slot is on its way.
    const int64_t slot = params_.Slot(token);
    Mask exists[2];
    Source sources[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Side& side = params_.sides[i];
      exists[i] = head < side.heads ? FirstOf<kWidth>(side.dim - first) : 0;
      const int64_t start =
          token * side.token_stride + head * side.source_head_stride + first * side.source_stride;
      sources[i] = Source::Load({side.source, start, 0, side.source_stride}, exists[i]);
    }
    if (!is_wanted(token)) return;
    if (!Holds(slot)) {
      if (slot >= 0 && head == 0 && first == 0) flag_.Raise(IndexFlag::kSlot, slot);
      return;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) Store(sources[i], params_.sides[i], slot, {head, first, 0, exists[i]});
  }

  // A token past the last slot is padding.
  FERRULE_DEVICE int64_t Slot(int64_t token) const {
    return token < params_.tokens ? params_.Slot(token) : -1;
  }

  FERRULE_DEVICE bool Holds(int64_t slot) const {
    return slot >= 0 && slot < params_.blocks * params_.block_size;
  }

  template <int kPacks, int kPackWidth>
  FERRULE_DEVICE void Store(const Fragment<T, kPacks, kPackWidth>& source, const PagedCache& cache,
                            int64_t slot, const HeadPart& part) const {
    if (part.exists == 0) return;
    const Division place = block_size_.Divide(slot);
    const int64_t start =
        cache.Offset({place.quotient, place.remainder}) + part.head * cache.cache_head_stride;
    const Placement to =
        Along({cache.cache, params_.dtype, cache.cache_stride}, start, part.first, part.pack_step);
    if constexpr (std::is_same_v<T, Stored>) {
      source.Store(to, part.exists);
    } else {
      const auto values = Divided(source.template As<float>(), cache.Scale(part.head));
      Fragment<Stored, kPacks, kPackWidth>::From(EncodeFp8(values, params_.format))
          .Store(to, part.exists);
    }
  }

 private:
  static constexpr int kWidth = kPerAccess<Stored>;
  using Side = CacheWriteParams::Side;
  using Source = Fragment<T, 1, kWidth>;

  // So that every slot is checked, even with nothing to write.
  static Divisor AtLeastOne(int64_t count) { return Divisor(std::max<int64_t>(count, 1)); }

  CacheWriteParams params_;
  IndexFlag flag_;
  Divisor head_threads_;
  Divisor heads_;
  Divisor block_size_;
};

}  // namespace ferrule::gpu
