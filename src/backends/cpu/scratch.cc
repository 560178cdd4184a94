#include "backends/cpu/scratch.h"

#include <cstdlib>
#include <new>
#include <utility>

#include <hwy/base.h>

namespace ferrule::cpu {
namespace {

constexpr int64_t kPage = 4096;

struct Spare {
  Spare() = default;
  Spare(const Spare&) = delete;
  Spare& operator=(const Spare&) = delete;
  ~Spare() { std::free(std::exchange(data, nullptr)); }

  std::byte* data = nullptr;
  int64_t capacity = 0;
};

// Empty while borrowed: a lent parallel-for may run another call on this thread as it waits.
thread_local Spare spare;

}  // namespace

Scratch::Scratch(int64_t bytes)
    : data_(std::exchange(spare.data, nullptr)), capacity_(spare.capacity) {
  // Under AddressSanitizer an exact, fresh buffer lets overruns show.
  if (data_ != nullptr && capacity_ >= bytes && !HWY_IS_ASAN) return;
  std::free(data_);
  void* memory = nullptr;
  if (posix_memalign(&memory, kPage, static_cast<size_t>(bytes)) != 0) throw std::bad_alloc();
  data_ = static_cast<std::byte*>(memory);
  capacity_ = bytes;
}

Scratch::~Scratch() {
  if (spare.data != nullptr) std::free(spare.data);
  spare.data = data_;
  spare.capacity = capacity_;
}

}  // namespace ferrule::cpu
