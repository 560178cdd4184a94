#include "backends/cpu/parallel.h"

#include <cfenv>
#include <new>

#include "backends/cpu/pool.h"

namespace ferrule::cpu {
namespace {

// A few microseconds: less than this does not repay handing work to another thread.
constexpr int64_t kLeastCostPerWorker = 8192;
// Enough runs to even out slow threads and uneven items, and few enough to cost nothing.
constexpr int64_t kRunsPerShare = 16;
// Hardware prefetches past the end of one worker's scratch, and would take the next one's lines.
constexpr int64_t kGapBetweenWorkers = 4096;

// Flushing subnormals is a setting of each thread. If they differed, a result's bits would depend
// on which thread made it.
struct TaskInCallersMode {
  static void Run(void* data, int32_t index) {
    const auto& self = *static_cast<TaskInCallersMode*>(data);
    femode_t own;
    fegetmode(&own);
    fesetmode(&self.mode);
    self.task(self.task_data, index);
    fesetmode(&own);
  }

  ferrule_task task;
  void* task_data;
  femode_t mode;
};

}  // namespace

int32_t Team::SizeFor(const Context& context, const Job& job) {
  const int64_t worthwhile = std::min(job.items, job.items * job.item_cost / kLeastCostPerWorker);
  if (worthwhile <= 1) return 1;
  const int32_t threads = context.threads != 0 ? context.threads : PoolSize();
  return static_cast<int32_t>(std::min<int64_t>({worthwhile, threads, kMostThreads}));
}

Team::Team(const Context& context, const Job& job)
    : context_(context),
      items_(job.items),
      uneven_(job.uneven),
      size_(SizeFor(context, job)),
      worker_stride_(
          RoundUp<int64_t>(sizeof(Share) + job.worker_bytes + kGapBetweenWorkers, alignof(Share))),
      scratch_(size_ * worker_stride_ + job.shared_bytes) {}

void Team::Launch(ferrule_task task, void* task_data) {
  if (size_ == 1) {
    task(task_data, 0);
    return;
  }
  const int64_t each = items_ / size_;
  const int64_t extra = items_ % size_;
  const int64_t run = uneven_ ? 1 : CeilDiv(each, kRunsPerShare);
  const auto start = [&](int64_t index) { return index * each + std::min(index, extra); };
  for (int32_t index = 0; index < size_; ++index) {
    new (ShareOf(index)) Share{start(index), start(index + 1), run};
  }
  TaskInCallersMode wrapped = {task, task_data};
  fegetmode(&wrapped.mode);
  if (context_.parallel_for != nullptr) {
    context_.parallel_for(context_.user_data, size_, TaskInCallersMode::Run, &wrapped);
  } else {
    RunOnPool(size_, TaskInCallersMode::Run, &wrapped);
  }
}

bool Worker::ClaimRun() {
  if (team_.size_ == 1) {
    end_ = team_.items_;
    return shares_done_++ == 0;
  }
  for (; shares_done_ < team_.size_; ++shares_done_) {
    Team::Share& share = *team_.ShareOf((index_ + shares_done_) % team_.size_);
    if (share.next.load(std::memory_order_relaxed) >= share.end) continue;
    begin_ = share.next.fetch_add(share.run, std::memory_order_relaxed);
    end_ = std::min(begin_ + share.run, share.end);
    if (begin_ < end_) return true;
  }
  return false;
}

}  // namespace ferrule::cpu
