// Memory traffic in small steps, for a kernel to take in the midst of its arithmetic so that the
// two overlap.
#if defined(FERRULE_CPU_TRAFFIC_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_TRAFFIC_INL_H_
#undef FERRULE_CPU_TRAFFIC_INL_H_
#else
#define FERRULE_CPU_TRAFFIC_INL_H_
#endif

#include <hwy/cache_control.h>

#include <algorithm>
#include <cstring>

#include "backends/cpu/copy.h"
#include "backends/cpu/scratch.h"
#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// An output this large would push itself out of the last-level cache. Storing past the cache then
// saves reading each line before it is overwritten.
inline constexpr int64_t kStreamingBytes = int64_t{20} << 20;

// Fetches a tile ahead of its use.
class Prefetcher {
 public:
  void Start(const Matrix& tile, int64_t rows, int64_t columns) {
    const int64_t size = SizeOf(tile.dtype);
    int64_t row_stride = tile.row_stride;
    int64_t stride = tile.stride;
    if (tile.is_transposed()) {
      std::swap(rows, columns);
      std::swap(row_stride, stride);
    }
    if (row_stride == columns * stride) columns *= std::exchange(rows, 1);
    const bool worthwhile = stride == 1 || stride == 2;
    rows_left_ = !worthwhile ? 0 : row_stride == 0 ? 1 : rows;
    row_ = reinterpret_cast<uintptr_t>(tile.data);
    row_bytes_ = columns * stride * size;
    row_step_ = row_stride * size;
    bytes_per_element_ = stride * size;
    done_ = 0;
  }

  // Fetches about as many elements.
  HWY_INLINE void Step(int64_t elements) {
    for (int64_t bytes = elements * bytes_per_element_; bytes > 0 && rows_left_ > 0;) {
      HWY_UNROLL(4)
      for (int64_t line = 0; line < kBurst; line += kCacheLine) {
        hwy::Prefetch(reinterpret_cast<const char*>(row_ + done_ + line));  // NOLINT(*-int-to-ptr)
      }
      bytes -= kBurst;
      done_ += kBurst;
      if (done_ >= row_bytes_) {
        row_ += row_step_;
        done_ = 0;
        --rows_left_;
      }
    }
  }

 private:
  static constexpr int64_t kBurst = 4 * kCacheLine;

  uintptr_t row_ = 0;  // Not a pointer, since a burst may run past the end.
  int64_t rows_left_ = 0;
  int64_t row_bytes_ = 0;
  int64_t row_step_ = 0;
  int64_t bytes_per_element_ = 0;
  int64_t done_ = 0;
};

// Copies bytes to memory without bringing them into the cache. The thread must call
// hwy::FlushStream() before another reads them.
class Streamer {
 public:
  void Start(const std::byte* from, std::byte* to, int64_t bytes) {
    const auto head = std::min<int64_t>(bytes, -reinterpret_cast<uintptr_t>(to) % kCacheLine);
    std::memcpy(to, from, head);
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

  void Finish() {
    Step(left_);
    if (left_ > 0) std::memcpy(to_, from_, std::exchange(left_, 0));
  }

 private:
  const std::byte* from_ = nullptr;
  std::byte* to_ = nullptr;
  int64_t left_ = 0;
};

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
