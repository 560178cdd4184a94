// The index flag of a caller who gives none: a word of pinned memory for each thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>

#include "core/backend.h"

namespace ferrule {

// Pinning memory is slow, so words come in batches and are reused. Kernels and graphs may outlive
// their thread, so the word that has been free longest goes first.
class ThreadWord {
 public:
  using Pin = void* (*)(size_t bytes);

  // The context's flag, or else the calling thread's.
  static int64_t* For(const Context& context, Pin pin) {
    if (context.index_flag != nullptr) return context.index_flag;
    thread_local const ThreadWord own(pin);
    return own.word_;
  }

  ThreadWord(const ThreadWord&) = delete;
  ThreadWord& operator=(const ThreadWord&) = delete;

  ~ThreadWord() {
    const std::scoped_lock lock(pool().mutex);
    pool().free.push_back(word_);
  }

 private:
  static constexpr size_t kBatch = 8192;
  static constexpr size_t kSpacing = 8;  // Ascend copies only to and from multiples of 64 bytes.

  struct Pool {
    std::mutex mutex;
    std::deque<int64_t*> free;
  };

  explicit ThreadWord(Pin pin) {
    const std::scoped_lock lock(pool().mutex);
    std::deque<int64_t*>& free = pool().free;
    if (free.size() < kBatch / 2) {
      auto* batch = static_cast<int64_t*>(pin(kBatch * kSpacing * sizeof(int64_t)));
      for (size_t i = 0; i < kBatch; ++i) free.push_front(batch + i * kSpacing);
    }
    word_ = free.front();
    free.pop_front();
    *word_ = 0;
  }

  static Pool& pool() {
    static Pool* const pool = new Pool;  // Never freed: threads may end after statics do.
    return *pool;
  }

  int64_t* word_;
};

}  // namespace ferrule
