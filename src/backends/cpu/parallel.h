// Shares a kernel's items among threads. Each starts on its own share and then helps the others.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "backends/cpu/scratch.h"
#include "core/backend.h"

namespace ferrule::cpu {

struct Job {
  int64_t items;
  int64_t item_cost;         // Roughly, in the time that softmax takes for one element.
  int64_t worker_bytes = 0;  // Scratch for each worker.
  int64_t shared_bytes = 0;  // Scratch for all of them.
  bool uneven = false;       // Items differ widely in cost, and are claimed one at a time.
};

class Team;

// One thread's part in a job.
class Worker {
 public:
  Worker(const Team& team, int32_t index) : team_(team), index_(index) {}

  // Calls visit(item) for items that no other worker gets, mostly in ascending runs.
  template <class Visit>
  [[gnu::always_inline]] void ForEachItem(const Visit& visit) {
    while (ClaimRun()) {
      for (int64_t item = begin_; item < end_; ++item) visit(item);
    }
  }

  // Likewise, but calls visit(begin, end) for each run.
  template <class Visit>
  [[gnu::always_inline]] void ForEachRun(const Visit& visit) {
    while (ClaimRun()) visit(begin_, end_);
  }

  std::byte* scratch() const;

 private:
  bool ClaimRun();

  const Team& team_;
  int32_t index_;
  int32_t shares_done_ = 0;
  int64_t begin_ = 0;
  int64_t end_ = 0;
};

// The workers and scratch for a job. It may make several passes over the items.
class Team {
 public:
  Team(const Context& context, const Job& job);

  static int32_t SizeFor(const Context& context, const Job& job);

  std::byte* shared_scratch() const { return scratch_.data() + size_ * worker_stride_; }

  // Calls work(Worker&) once for each worker, and returns when every item is done.
  template <class Work>
  void Run(const Work& work) {
    struct Call {
      const Team& team;
      const Work& work;
    } call = {*this, work};
    Launch(
        [](void* data, int32_t index) {
          const Call& self = *static_cast<Call*>(data);
          Worker worker(self.team, index);
          self.work(worker);
        },
        &call);
  }

 private:
  friend class Worker;

  // The items that a worker starts with. It heads that worker's scratch.
  struct alignas(2 * kCacheLine) Share {
    std::atomic<int64_t> next;
    int64_t end;
    int64_t run;
  };

  Share* ShareOf(int32_t index) const {
    return reinterpret_cast<Share*>(scratch_.data() + index * worker_stride_);
  }

  void Launch(ferrule_task task, void* task_data);

  const Context& context_;
  int64_t items_;
  bool uneven_;
  int32_t size_;
  int64_t worker_stride_;
  Scratch scratch_;
};

inline std::byte* Worker::scratch() const {
  return reinterpret_cast<std::byte*>(team_.ShareOf(index_) + 1);
}

}  // namespace ferrule::cpu
