// Runs a kernel's threads as fibers, one cluster of blocks at a time.
//
// A thread runs until it waits, and a warp until its next barrier, so whatever depends on a missing
// barrier sees stale or poisoned memory. The order of lanes, warps and blocks changes every time:
// forward, backward, shuffled. What would hang or be undefined on a GPU aborts, with the reason.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace emulator {

struct Launch {
  int64_t blocks;
  int threads;
  int cluster_blocks;
  size_t shared_bytes;
  std::function<void(int64_t block, void* shared)> kernel;
};

void Run(const Launch& launch);

// For the running thread.
struct Index {
  unsigned x;
};
extern Index thread_index;

[[noreturn]] void Fault(const char* what);
void RequireShared(const void* address, size_t bytes);

// Once all of a warp's lanes have come, runs `instruction` on each one's operands.
using WarpInstruction = void (*)(void* const* operands);
void WithWarp(WarpInstruction instruction, void* operands);

// cp.async. The destination is poisoned until the thread waits. A null source gives zeros.
void CopyInBackground(void* to, const void* from, size_t bytes);
void WaitForCopies();

void BlockBarrier(int line = __builtin_LINE());
void ClusterBarrier(int line = __builtin_LINE());
const void* InClusterBlock(const void* shared, int block);

}  // namespace emulator
