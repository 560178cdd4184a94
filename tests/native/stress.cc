// The case runner's device "stress:0", which is the CPU under one of two ordeals. With the setting
// `callers`, that many threads make the call at once. Without it, each allocation fails in turn.
#include <cerrno>
#include <cstddef>
#include <thread>
#include <utility>

#include "call.h"

namespace {

thread_local int allocations_left = -1;  // Before one fails. Negative for never.

void* Allocate(size_t alignment, size_t bytes) {
  const int left = std::exchange(allocations_left, std::max(allocations_left - 1, -1));
  if (left == 0) return nullptr;
  return std::aligned_alloc(alignment, (bytes / alignment + 1) * alignment);
}

void Require(bool holds, const char* what) {
  if (holds) return;
  std::cerr << what << '\n';
  std::abort();
}

Call CopyOf(const Call& given) {
  Call call = {.context = given.context, .tensors = given.tensors, .scalars = given.scalars};
  for (const Buffer& buffer : given.buffers)
    std::copy_n(buffer.data, buffer.size,
                call.buffers.emplace_back(buffer.size, buffer.misalignment).data);
  for (auto& [name, tensor] : call.tensors) call.Describe(tensor);
  return call;
}

ferrule_status AmongThreads(Operator op, Call& call) {
  const Call given = CopyOf(call);
  const ferrule_status status = op(call);
  const auto wanted = call.Contents();
  std::vector<std::jthread> callers(std::stoi(call.scalars.at("callers")));
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (int turn = 0; turn < 2; ++turn) {
        const Call own = CopyOf(given);
        Require(op(own) == status && own.Contents() == wanted, "a result differs among threads");
      }
    });
  }
  return status;
}

ferrule_status WithoutMemory(Operator op, Call& call, std::ostream& notes) {
  const Call given = CopyOf(call);
  const ferrule_status status = op(call);
  int refusals = 0;
  for (int allowed = 0, unused = -1; unused < 0; ++allowed) {
    Call own = CopyOf(given);
    ferrule_status outcome = FERRULE_OK;
    std::jthread([&] {  // A new thread has no scratch from before.
      allocations_left = allowed;
      outcome = op(own);
      unused = std::exchange(allocations_left, -1);
    })
        .join();
    const bool refused = outcome == FERRULE_OUT_OF_MEMORY;
    Require(refused || outcome == status, "a failed allocation gives the wrong status");
    Require(own.Contents() == (refused ? given : call).Contents(),
            "a failed allocation spoils memory");
    refusals += refused;
  }
  notes << "refusals=" << refusals;
  return status;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
int posix_memalign(void** memory, size_t alignment, size_t bytes) noexcept {
  *memory = Allocate(alignment, bytes);
  return *memory == nullptr ? ENOMEM : 0;
}

[[gnu::noinline]] void* operator new(size_t bytes) {
  void* memory = Allocate(alignof(std::max_align_t), bytes);
  return memory != nullptr ? memory : throw std::bad_alloc();
}

[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept {
  std::free(memory);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

ferrule_status RunOnDevice(Operator op, Call& call, std::ostream& notes) {
  call.context.threads = 3;
  return call.scalars.contains("callers") ? AmongThreads(op, call) : WithoutMemory(op, call, notes);
}
