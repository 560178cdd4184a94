// Stores that bypass the cache, in small steps that a kernel can take amid its arithmetic.
#if defined(FERRULE_CPU_STREAMER_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_STREAMER_INL_H_
#undef FERRULE_CPU_STREAMER_INL_H_
#else
#define FERRULE_CPU_STREAMER_INL_H_
#endif

#include <hwy/cache_control.h>

#include <algorithm>
#include <cstring>

#include "backends/cpu/rows-inl.h"
#include "backends/cpu/scratch.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// An output this large would push itself out of the last-level cache. Storing past the cache then
// saves reading each line before it is overwritten.
inline constexpr int64_t kStreamingBytes = int64_t{32} << 20;

// Copies bytes to memory without bringing them into the cache. The thread must call
// hwy::FlushStream() before another reads them.
class Streamer {
 public:
  void Start(const std::byte* from, std::byte* to, int64_t bytes) {
    const auto head = std::min<int64_t>(bytes, -reinterpret_cast<uintptr_t>(to) % kCacheLine);
    if (head > 0) std::memcpy(to, from, head);
    from_ = from + head;
    to_ = to + head;
    left_ = bytes - head;
  }

  HWY_INLINE void Step(int64_t bytes) {
    const hn::ScalableTag<uint8_t> d;
    const auto* from = reinterpret_cast<const uint8_t*>(from_);
    auto* to = reinterpret_cast<uint8_t*>(to_);
    bytes = std::min(bytes + kCacheLine - 1, left_) & -kCacheLine;
    for (int64_t line = 0; line < bytes; line += kCacheLine) {
      HWY_UNROLL(4)
      for (int64_t i = 0; i < kCacheLine; i += kLanes<decltype(d)>) {
        hn::Stream(hn::LoadU(d, from + line + i), d, to + line + i);
      }
    }
    from_ += bytes;
    to_ += bytes;
    left_ -= bytes;
  }

  bool is_busy() const { return left_ > 0; }

  void Finish() {
    Step(left_);
    if (left_ > 0) std::memcpy(to_, from_, std::exchange(left_, 0));
  }

 private:
  const std::byte* from_ = nullptr;
  std::byte* to_ = nullptr;
  int64_t left_ = 0;
};

HWY_INLINE void StreamBytes(const std::byte* from, std::byte* to, int64_t bytes) {
  Streamer streamer;
  streamer.Start(from, to, bytes);
  streamer.Finish();
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
