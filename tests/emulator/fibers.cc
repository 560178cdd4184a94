#include "fibers.h"

#include <sanitizer/common_interface_defs.h>

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "hardware.h"

// Present only under AddressSanitizer, which must be told of each change of stack.
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

namespace emulator {

Index thread_index;

void Fault(const char* what) {
  std::fprintf(stderr, "GPU emulator: %s\n", what);
  std::abort();
}

namespace {

namespace context = boost::context;
constexpr int kLanes = kHardware.lanes;

struct Stop {
  enum Kind : uint8_t { kWarp, kBlockBarrier, kClusterBarrier, kEnd } kind;
  int line;  // A barrier's.
  WarpInstruction instruction;

  bool operator!=(const Stop& other) const {
    return kind != other.kind || line != other.line || instruction != other.instruction;
  }
};

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

struct Stack {
  const void* bottom;
  size_t size;
};

void Switch(context::fiber& to, const Stack& stack, Stack* left = nullptr) {
  void* saved = nullptr;
  if (__sanitizer_start_switch_fiber)
    __sanitizer_start_switch_fiber(&saved, stack.bottom, stack.size);
  to = std::move(to).resume();
  if (__sanitizer_finish_switch_fiber) {
    __sanitizer_finish_switch_fiber(saved, left ? &left->bottom : nullptr,
                                    left ? &left->size : nullptr);
  }
}

// One GPU thread after another, for the life of the process.
class Fiber {
 public:
  Fiber() {
    context::protected_fixedsize_stack allocator(kStackBytes);
    const context::stack_context stack = allocator.allocate();
    stack_ = {static_cast<char*>(stack.sp) - stack.size, stack.size};
    // Each starts at another offset in its page, or their frames would share a few cache sets.
    static size_t made = 0;
    const size_t skipped = made++ % 16 * 256;
    const context::preallocated place(static_cast<char*>(stack.sp) - skipped, stack.size - skipped,
                                      stack);
    self_ =
        context::fiber(std::allocator_arg, place, allocator, [this](context::fiber&& scheduler) {
          scheduler_ = std::move(scheduler);
          if (__sanitizer_finish_switch_fiber) {
            __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack_.bottom,
                                            &scheduler_stack_.size);
          }
          while (true) RunKernel();
          return std::move(scheduler_);
        });
  }

  void Resume() { Switch(self_, stack_); }

  void Wait(Stop reason) {
    stop = reason;
    Switch(scheduler_, scheduler_stack_, &scheduler_stack_);
  }

  Stop stop = {};
  void* operands = nullptr;
  std::vector<Copy> copies;

 private:
  static constexpr size_t kStackBytes = 128 << 10;

  void RunKernel();

  context::fiber self_;
  context::fiber scheduler_;
  Stack stack_;
  Stack scheduler_stack_ = {};
};

struct Block {
  int64_t index;
  size_t first_fiber;
  void* shared;
  bool ended = false;
};

// The stream's lock lets one launch run at a time.
struct Machine {
  std::vector<Fiber*> fibers;
  std::vector<Block> cluster;
  const Launch* launch = nullptr;
  Block* block = nullptr;
  Fiber* fiber = nullptr;
  std::minstd_rand random{1};  // NOLINT(bugprone-random-generator-seed): runs repeat.
  int turn = 0;
};

Machine& machine = *new Machine;  // NOLINT(bugprone-throwing-static-initialization)

void Fiber::RunKernel() {
  machine.launch->kernel(machine.block->index, machine.block->shared);
  if (!copies.empty()) Fault("a thread ends with copies under way");
  Wait({Stop::kEnd, 0});
}

std::vector<int> Order(int64_t count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (machine.turn % 3 == 1) std::reverse(order.begin(), order.end());
  if (machine.turn % 3 == 2) std::shuffle(order.begin(), order.end(), machine.random);
  return order;
}

Stop RunWarp(int warp) {
  const int lanes = std::min(kLanes, machine.launch->threads - warp * kLanes);
  Fiber* const* fibers = &machine.fibers[machine.block->first_fiber + warp * kLanes];
  const std::vector<int> order = Order(lanes);
  while (true) {
    for (const int lane : order) {
      thread_index.x = warp * kLanes + lane;
      machine.fiber = fibers[lane];
      machine.fiber->Resume();
    }
    const Stop stop = fibers[0]->stop;
    for (int lane = 0; lane < lanes; ++lane) {
      if (fibers[lane]->stop != stop) Fault("a warp's lanes diverge at a shuffle or barrier");
    }
    if (stop.kind != Stop::kWarp) return stop;
    if (lanes != kLanes) Fault("a shuffle names a lane that does not exist");
    void* operands[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) operands[lane] = fibers[lane]->operands;
    stop.instruction(operands);
  }
}

// Runs each of `count` parts to its next stop, which must be the same for all.
template <class RunPart>
Stop RunTogether(int count, const char* if_not, const RunPart& run_part) {
  std::vector<Stop> stops;
  for (const int part : Order(count)) {
    stops.push_back(run_part(part));
    if (stops.back() != stops.front()) Fault(if_not);
  }
  return stops.front();
}

Stop RunBlock(int rank) {
  machine.block = &machine.cluster[rank];
  const int warps = (machine.launch->threads + kLanes - 1) / kLanes;
  Stop stop = {Stop::kBlockBarrier, 0};
  while (stop.kind == Stop::kBlockBarrier) {
    stop = RunTogether(warps, "a block's warps diverge at a barrier", RunWarp);
  }
  machine.block->ended = stop.kind == Stop::kEnd;
  return stop;
}

void RunCluster(const Launch& launch, int64_t first_block) {
  for (size_t rank = 0; rank < static_cast<size_t>(launch.cluster_blocks); ++rank) {
    void* shared = std::malloc(launch.shared_bytes);
    // Huge as a float or a double: unlike NaN, it also spoils a maximum.
    std::memset(shared, 0x7E, launch.shared_bytes);
    machine.cluster.push_back(
        {first_block + static_cast<int64_t>(rank), rank * launch.threads, shared});
  }
  while (RunTogether(launch.cluster_blocks, "a cluster's blocks diverge at a barrier", RunBlock)
             .kind != Stop::kEnd) {
  }
  for (const Block& block : machine.cluster) std::free(block.shared);
  machine.cluster.clear();
  ++machine.turn;
}

}  // namespace

void Run(const Launch& launch) {
  machine.launch = &launch;
  const size_t threads = launch.cluster_blocks * launch.threads;
  while (machine.fibers.size() < threads) machine.fibers.push_back(new Fiber);
  for (const int cluster : Order(launch.blocks / launch.cluster_blocks)) {
    RunCluster(launch, cluster * launch.cluster_blocks);
  }
}

void RequireShared(const void* address, size_t bytes) {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(machine.block->shared);
  if (offset >= machine.launch->shared_bytes || offset + bytes > machine.launch->shared_bytes)
    Fault("an address is not in shared memory");
  if (offset % bytes != 0) Fault("a misaligned address in shared memory");
}

void WithWarp(WarpInstruction instruction, void* operands) {
  machine.fiber->operands = operands;
  machine.fiber->Wait({Stop::kWarp, 0, instruction});
}

void CopyInBackground(void* to, const void* from, size_t bytes) {
  RequireShared(to, bytes);
  if (reinterpret_cast<uintptr_t>(from) % bytes != 0) Fault("a copy from a misaligned address");
  std::memset(to, 0xFF, bytes);
  machine.fiber->copies.push_back({to, from, bytes});
}

void WaitForCopies() {
  for (const auto& [to, from, bytes] : machine.fiber->copies)
    from == nullptr ? std::memset(to, 0, bytes) : std::memcpy(to, from, bytes);
  machine.fiber->copies.clear();
}

void BlockBarrier(int line) { machine.fiber->Wait({Stop::kBlockBarrier, line}); }

void ClusterBarrier(int line) { machine.fiber->Wait({Stop::kClusterBarrier, line}); }

const void* InClusterBlock(const void* shared, int block) {
  if (block < 0 || block >= machine.launch->cluster_blocks || machine.cluster[block].ended) {
    Fault("a block reads the shared memory of one that has ended or is not in its cluster");
  }
  const auto offset = static_cast<const char*>(shared) - static_cast<char*>(machine.block->shared);
  return static_cast<char*>(machine.cluster[block].shared) + offset;
}

}  // namespace emulator
