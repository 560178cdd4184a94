#include "backends/cpu/benchmark_copy.h"

#include <algorithm>

#include "backends/cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/benchmark_copy.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/streamer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

void BenchmarkCopy(const Context& context, std::byte* to, const std::byte* from, int64_t bytes,
                   bool streaming) {
  constexpr int64_t kChunk = 16384;
  const auto copy_chunk = [&](int64_t chunk) HWY_ATTR {
    const int64_t begin = chunk * kChunk;
    const int64_t end = std::min(begin + kChunk, bytes);
    if (streaming && to != from) return StreamBytes(from + begin, to + begin, end - begin);
    const auto* source = reinterpret_cast<const uint8_t*>(from);
    auto* target = reinterpret_cast<uint8_t*>(to);
    ForEachVector(hn::ScalableTag<uint8_t>(), begin, end, [&](auto d, int64_t i) HWY_ATTR {
      hn::StoreU(hn::LoadU(d, source + i), d, target + i);
    });
  };
  Team team(context, {.items = CeilDiv(bytes, kChunk), .item_cost = kChunk / 16});
  team.Run([&](Worker& worker) HWY_ATTR {
    worker.ForEachItem(copy_chunk);
    hwy::FlushStream();
  });
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

HWY_EXPORT(BenchmarkCopy);

void BenchmarkCopy(const Context& context, std::byte* to, const std::byte* from, int64_t bytes,
                   bool streaming) {
  HWY_DYNAMIC_DISPATCH(BenchmarkCopy)(context, to, from, bytes, streaming);
}

}  // namespace ferrule::cpu
#endif
