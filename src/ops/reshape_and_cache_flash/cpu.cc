#include <algorithm>

#include "backends/cpu/copy.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/parallel.h"
#include "core/error.h"
#include "ops/reshape_and_cache_flash/reshape_and_cache_flash.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/reshape_and_cache_flash/cpu.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/fp8-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

using Side = CacheWriteParams::Side;

template <class T>
HWY_NOINLINE void QuantizeHeads(const Matrix from, const Matrix to, const Side side,
                                const Fp8Format format) {
  for (int64_t head = 0; head < side.heads; ++head) {
    const float scale = side.scales == nullptr ? 1 : side.scales[head * side.scale_stride];
    const T* values = from.Row<T>(head);
    auto* codes = to.Row<uint8_t>(head);
    ForEachVector(hn::ScalableTag<float>(), 0, side.dim, [&](auto d, int64_t i) FERRULE_INLINE {
      const auto scaled = hn::Div(LoadWide(d, values + i), hn::Set(d, scale));
      hn::StoreU(EncodeFp8(d, scaled, format), hn::Rebind<uint8_t, decltype(d)>(), codes + i);
    });
  }
}

// Strided tokens are staged here: the source, then the codes.
int64_t StagingBytes(const Side& side) {
  return side.heads * side.dim * (int64_t{sizeof(float)} + 1);
}

void WriteToken(const CacheWriteParams& params, int64_t token, std::byte* staging) {
  const int64_t slot = params.Slot(token);
  if (slot < 0) return;
  const int64_t block = slot / params.block_size;
  const int64_t place = slot % params.block_size;
  const DType cache_type = params.quantize ? FERRULE_U8 : params.dtype;
  for (const Side& side : params.sides) {
    if (side.heads * side.dim == 0) continue;
    const Matrix from = {side.source + token * side.token_stride * SizeOf(params.dtype),
                         params.dtype, side.source_head_stride, side.source_stride};
    const Matrix to = {
        side.cache + (block * side.block_stride + place * side.slot_stride) * SizeOf(cache_type),
        cache_type, side.cache_head_stride, side.cache_stride};
    if (!params.quantize) {
      cpu::CopyMatrix(from, to, side.heads, side.dim);
      continue;
    }
    const Matrix values = Gather(from, side.heads, side.dim, staging);
    const Matrix codes =
        DenseStandIn(to, side.dim, staging + side.heads * side.dim * sizeof(float));
    WithDataType(params.dtype, [&]<class T>(T) FERRULE_INLINE {
      QuantizeHeads<T>(values, codes, side, params.format);
    });
    Scatter(codes, to, side.heads, side.dim);
  }
}

void CheckSlots(const CacheWriteParams& params) {
  const int64_t capacity = params.blocks * params.block_size;
  for (int64_t token = 0; token < params.tokens; ++token) {
    if (params.Slot(token) >= capacity) {
      Refuse(FERRULE_INVALID_INDEX, "slot_mapping has ", params.Slot(token), " for token ", token,
             ", expected less than ", capacity, " (", params.blocks, " blocks of ",
             params.block_size, ")");
    }
  }
}

}  // namespace

void ReshapeAndCacheFlash(const Context& context, const CacheWriteParams& params) {
  CheckSlots(params);
  const auto& [keys, values] = params.sides;
  const int64_t elements = keys.heads * (keys.dim + values.dim);
  Team team(
      context,
      {.items = params.tokens,
       .item_cost = 32 + (params.quantize ? elements : elements * SizeOf(params.dtype) / 16),
       .worker_bytes = params.quantize ? std::max(StagingBytes(keys), StagingBytes(values)) : 0});
  team.Run([&](Worker& worker) HWY_ATTR {
    worker.ForEachItem([&](int64_t token) HWY_ATTR { WriteToken(params, token, worker.scratch()); });
  });
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

HWY_EXPORT(ReshapeAndCacheFlash);

void ReshapeAndCacheFlash(const Context& context, const CacheWriteParams& params) {
  HWY_DYNAMIC_DISPATCH(ReshapeAndCacheFlash)(context, params);
}

}  // namespace ferrule::cpu
#endif
