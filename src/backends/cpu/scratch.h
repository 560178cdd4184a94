// Working memory for kernels. It is all taken before anything is written, on the calling thread.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.h"

namespace ferrule::cpu {

inline constexpr int64_t kCacheLine = 64;

// Borrows the calling thread's buffer, which stays allocated between calls because fresh pages cost
// more than the arithmetic done in them.
class Scratch {
 public:
  explicit Scratch(int64_t bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  std::byte* data() const { return data_; }

 private:
  std::byte* data_;
  int64_t capacity_;
};

// Lays out arrays one after another, each on its own cache lines.
class ScratchLayout {
 public:
  template <class T>
  struct Array {
    int64_t offset = 0;
    T* In(std::byte* scratch) const { return reinterpret_cast<T*>(scratch + offset); }
  };

  template <class T>
  Array<T> Add(int64_t count) {
    const Array<T> array = {bytes_};
    bytes_ += RoundUp(count * int64_t{sizeof(T)}, kCacheLine);
    return array;
  }

  int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

}  // namespace ferrule::cpu
