// Working memory for kernels. It is all taken before anything is written, on the calling thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <utility>

#include "core/portable.h"

namespace ferrule::cpu {

inline constexpr int64_t kCacheLine = 64;

// Borrows the calling thread's buffer, which stays allocated between calls because fresh pages cost
// more than the arithmetic done in them.
class Scratch {
 public:
  struct Buffer {
    struct Free {
      void operator()(std::byte* bytes) const { std::free(bytes); }
    };
    std::unique_ptr<std::byte, Free> memory;
    int64_t capacity = 0;
  };

  explicit Scratch(int64_t bytes);
  ~Scratch() { home_ = std::move(buffer_); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  std::byte* data() const { return buffer_.memory.get(); }

 private:
  Buffer& home_;
  Buffer buffer_;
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
