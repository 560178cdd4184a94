#include "backends/cpu/yardsticks.h"

#include <algorithm>

#include "backends/cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/yardsticks.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/matrix-inl.h"
#include "backends/cpu/streamer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kChunk = 16384;

HWY_INLINE void Read(const std::byte* from, int64_t begin, int64_t end, bool prefetches) {
  constexpr int64_t kAhead = 4096;
  const hn::ScalableTag<uint8_t> d;
  auto all = hn::Zero(d);
  for (int64_t i = begin; i + kLanes<decltype(d)> <= end; i += kLanes<decltype(d)>) {
    if (prefetches) PrefetchBytes(reinterpret_cast<uintptr_t>(from) + i + kAhead, 1);
    all = hn::Or(all, hn::LoadU(d, reinterpret_cast<const uint8_t*>(from) + i));
  }
  hwy::PreventElision(hn::AllTrue(d, hn::Eq(all, hn::Zero(d))));
}

void BenchmarkArithmetic(const Context& context, DType dtype, int64_t count) {
  WithDataType(dtype, [&]<class T>(T) HWY_ATTR {
    constexpr int64_t kSteps = 1024;
    Team team(context, {.items = CeilDiv(count, kSteps * kTileRows * kPanelWidth * kPerWord<T>),
                        .item_cost = kChunk});
    team.Run([&](Worker& worker) HWY_ATTR {
      worker.ForEachItem([&](int64_t item) HWY_ATTR {
        RegisterTile<T, kTileRows, kPanelVectors> tile;
        tile.ForEach([&](int row, int v) FERRULE_INLINE {
          tile.sums[row][v] = hn::Set(Floats(), static_cast<float>(row * kPanelVectors + v));
        });
        const auto word = hn::Set(Floats(), static_cast<float>(item));
        for (int64_t step = 0; step < kSteps; ++step) {
          tile.ForEach([&](int row, int v) FERRULE_INLINE {
            tile.sums[row][v] = MulAddWords<T>(word, word, tile.sums[row][v]);
          });
        }
        auto total = hn::Zero(Floats());
        tile.ForEach([&](int row, int v)
                         FERRULE_INLINE { total = hn::Add(total, tile.sums[row][v]); });
        hwy::PreventElision(hn::ReduceSum(Floats(), total));
      });
    });
  });
}

void BenchmarkCopy(const Context& context, std::byte* to, const std::byte* from, int64_t bytes,
                   bool streaming) {
  const auto copy_chunk = [&](int64_t chunk) HWY_ATTR {
    const int64_t begin = chunk * kChunk;
    const int64_t end = std::min(begin + kChunk, bytes);
    if (to == nullptr) return Read(from, begin, end, streaming);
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
HWY_EXPORT(BenchmarkArithmetic);

void BenchmarkArithmetic(const Context& context, DType dtype, int64_t count) {
  HWY_DYNAMIC_DISPATCH(BenchmarkArithmetic)(context, dtype, count);
}

void BenchmarkCopy(const Context& context, std::byte* to, const std::byte* from, int64_t bytes,
                   bool streaming) {
  HWY_DYNAMIC_DISPATCH(BenchmarkCopy)(context, to, from, bytes, streaming);
}

}  // namespace ferrule::cpu
#endif
