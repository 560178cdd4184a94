#include "backends/cpu/pool.h"

#include <hwy/cache_control.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>

#include "core/error.h"

namespace ferrule::cpu {
namespace {

// Waking a sleeping thread takes longer than a small job, so waits spin for this long first.
constexpr std::chrono::microseconds kSpinTime(200);

template <class Condition>
bool SpinUntil(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 32; ++i) {
      if (condition()) return true;
      hwy::Pause();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// One thread and its mailbox. It always gets the same task index, and so finds its share of a
// repeated call still in its cache.
class alignas(128) Helper {
 public:
  explicit Helper(int32_t index) : index_(index) {
    std::thread thread(&Helper::Serve, this);
    pthread_setname_np(thread.native_handle(), "ferrule");
    thread.detach();
  }

  void Post(ferrule_task task, void* task_data) {
    task_ = task;
    task_data_ = task_data;
    state_.store(kPosted);
    state_.notify_one();
  }

  // Returns once the posted task has run. If the thread has not woken yet, the caller runs it.
  void Join() {
    if (RunIfPosted()) return;
    while (!SpinUntil([&] { return state_.load() == kIdle; })) std::this_thread::yield();
  }

 private:
  enum State : int32_t { kIdle, kPosted, kRunning };  // NOLINT(performance-enum-size): a futex.

  bool RunIfPosted() {
    int32_t expected = kPosted;
    if (state_.load() != kPosted || !state_.compare_exchange_strong(expected, kRunning)) {
      return false;
    }
    task_(task_data_, index_);
    state_.store(kIdle, std::memory_order_release);
    return true;
  }

  [[noreturn]] void Serve() {
    for (;;) {
      if (!SpinUntil([&] { return RunIfPosted(); })) state_.wait(kIdle);
    }
  }

  std::atomic<int32_t> state_ = kIdle;
  int32_t index_;
  ferrule_task task_ = nullptr;
  void* task_data_ = nullptr;
};

// Helpers live as long as the process; the library is linked so that it is never unloaded.
Helper* helpers[kMostThreads];
int32_t helper_count = 0;
std::atomic<bool> busy = false;
std::atomic<int32_t> chosen_size = 0;
std::atomic<int32_t> default_size = 0;

void ForgetParentThreads() {
  helper_count = 0;
  busy = false;
  default_size = 0;
}

[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, ForgetParentThreads);

int32_t FindDefaultSize() {
  const char* setting = std::getenv("FERRULE_NUM_THREADS");  // NOLINT(concurrency-mt-unsafe)
  int64_t size = setting == nullptr ? 0 : std::strtoll(setting, nullptr, 10);
  if (size <= 0) {
    cpu_set_t allowed;
    size = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : kMostThreads;
  }
  return static_cast<int32_t>(std::min<int64_t>(size, kMostThreads));
}

// Returns how many there are. A process at its thread limit makes do with fewer.
int32_t StartHelpers(int32_t wanted) noexcept {
  try {
    for (; helper_count < wanted; ++helper_count) {
      helpers[helper_count] = new Helper(helper_count + 1);
    }
  } catch (const std::exception&) {
    return helper_count;
  }
  return wanted;
}

}  // namespace

int32_t PoolSize() {
  if (const int32_t chosen = chosen_size; chosen != 0) return chosen;
  if (default_size == 0) default_size = FindDefaultSize();
  return default_size;
}

void SetPoolSize(int32_t count) {
  if (count < 0 || count > kMostThreads) {
    Refuse(FERRULE_INVALID_ARGUMENT, "count is ", count, ", expected 0 to ", kMostThreads);
  }
  chosen_size = count;
}

void RunOnPool(int32_t count, ferrule_task task, void* task_data) {
  const bool owner = !busy.exchange(true, std::memory_order_acquire);
  const int32_t helping = owner ? StartHelpers(count - 1) : 0;
  for (int32_t i = 0; i < helping; ++i) helpers[i]->Post(task, task_data);
  task(task_data, 0);
  for (int32_t i = helping + 1; i < count; ++i) task(task_data, i);
  for (int32_t i = 0; i < helping; ++i) helpers[i]->Join();
  if (owner) busy.store(false, std::memory_order_release);
}

}  // namespace ferrule::cpu
