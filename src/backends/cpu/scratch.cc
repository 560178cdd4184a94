#include "backends/cpu/scratch.h"

#include <hwy/base.h>
#include <pthread.h>

#include <cstdlib>
#include <new>
#include <utility>

namespace ferrule::cpu {
namespace {

constexpr int64_t kPage = 4096;

// Not a thread_local, which would be destroyed before the calls that exit handlers may make.
pthread_key_t MakeKey() noexcept {
  pthread_key_t key = 0;
  pthread_key_create(&key, [](void* buffer) { delete static_cast<Scratch::Buffer*>(buffer); });
  return key;
}

// Made at load: a child forked while another thread was making it would wait for ever.
const pthread_key_t key = MakeKey();

// Empty while borrowed: a lent parallel-for may run another call on this thread as it waits.
Scratch::Buffer& ThreadsBuffer() {
  auto* buffer = static_cast<Scratch::Buffer*>(pthread_getspecific(key));
  if (buffer == nullptr) pthread_setspecific(key, buffer = new Scratch::Buffer);
  return *buffer;
}

}  // namespace

Scratch::Scratch(int64_t bytes) : home_(ThreadsBuffer()), buffer_(std::move(home_)) {
  // Under AddressSanitizer an exact, fresh buffer lets overruns show.
  if (buffer_.memory != nullptr && buffer_.capacity >= bytes && !HWY_IS_ASAN) return;
  buffer_.memory.reset();
  void* memory = nullptr;
  if (posix_memalign(&memory, kPage, static_cast<size_t>(bytes)) != 0) throw std::bad_alloc();
  buffer_.memory.reset(static_cast<std::byte*>(memory));
  buffer_.capacity = bytes;
}

}  // namespace ferrule::cpu
