#include "machine.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace acl_double {
namespace {

constexpr int32_t kDevices = 2;
constexpr int32_t kPlanted = 507899;
constexpr size_t kCopyAlignment = 64;

// Its addresses fault when the host touches them, unless it is adopted. The bytes are elsewhere.
struct Allocation {
  size_t size;
  std::vector<std::byte> bytes;
};

struct alignas(kCopyAlignment) Line {
  std::byte bytes[kCopyAlignment];
};

struct Machine {
  Tally tally = {};
  int64_t failing_call = 0;
  std::map<const std::byte*, Allocation> memory;
  std::deque<std::vector<Line>> pinned;
  std::map<std::pair<int32_t, aclrtStream>, std::vector<std::function<void()>>> streams;
};

Machine& machine() {
  static auto* const machine = new Machine;  // Never freed: threads' flags outlive statics.
  return *machine;
}

thread_local std::optional<int32_t> current_device;
thread_local std::string recent_message;

int32_t CurrentDevice() {
  if (!current_device) throw Failure{107002, "this thread has no device"};
  return *current_device;
}

bool IsPinned(const void* host) {
  return std::ranges::any_of(machine().pinned, [=](const std::vector<Line>& block) {
    return block.data() <= host && host < block.data() + block.size();
  });
}

void Finish(std::vector<std::function<void()>>& queue) {
  for (const auto& work : std::exchange(queue, {})) work();
}

void FinishStream(aclrtStream stream) {
  ++tally().waits;
  Finish(machine().streams[{CurrentDevice(), stream}]);
}

std::function<void()> Transfer(void* to, size_t room, const void* from, size_t bytes,
                               aclrtMemcpyKind kind) {
  Require(bytes <= room, "the copy must fit its destination");
  ++tally().copies;
  tally().copied_bytes += static_cast<int64_t>(bytes);
  return [=] {
    if (bytes == 0) return;
    if (kind == ACL_MEMCPY_HOST_TO_DEVICE) {
      std::memcpy(Backing(to, bytes), from, bytes);
    } else {
      std::memcpy(to, Backing(from, bytes), bytes);
    }
  };
}

}  // namespace

Tally& tally() { return machine().tally; }

int32_t Attempt(const char* function, const std::function<void()>& body) {
  try {
    if (++tally().calls == machine().failing_call) {
      tally().failed = function;
      throw Failure{kPlanted, "it was told to fail"};
    }
    body();
    return ACL_SUCCESS;
  } catch (const Failure& failure) {
    recent_message += std::string("[") + function + ": " + failure.what() + "]";
    return failure.status;
  }
}

std::byte* Backing(const void* device, size_t bytes) {
  const auto* address = static_cast<const std::byte*>(device);
  auto found = machine().memory.upper_bound(address);
  Require(found != machine().memory.begin(), "an address must be in device memory");
  auto& [start, allocation] = *--found;
  const size_t offset = address - start;
  Require(offset + bytes <= allocation.size, "memory must lie within one live allocation");
  return allocation.bytes.empty() ? const_cast<std::byte*>(address) : &allocation.bytes[offset];
}

void Enqueue(aclrtStream stream, std::function<void()> work) {
  machine().streams[{CurrentDevice(), stream}].push_back(std::move(work));
}

}  // namespace acl_double

using namespace acl_double;

void acl_double_reset(int64_t failing_call) {
  tally() = {.handles = tally().handles};
  machine().failing_call = failing_call;
}

Tally acl_double_tally() { return tally(); }

void acl_double_adopt(void* memory, size_t bytes) {
  machine().memory[static_cast<std::byte*>(memory)] = {.size = bytes};
}

const char* aclGetRecentErrMsg() {
  thread_local std::string taken;
  taken = std::exchange(recent_message, {});
  return taken.empty() ? nullptr : taken.c_str();
}

aclError aclrtGetDeviceCount(uint32_t* count) {
  return Attempt(__func__, [&] { *count = kDevices; });
}

aclError aclrtGetDevice(int32_t* device) {
  return Attempt(__func__, [&] { *device = CurrentDevice(); });
}

aclError aclrtSetDevice(int32_t device) {
  return Attempt(__func__, [&] {
    Require(0 <= device && device < kDevices, "the device must exist");
    current_device = device;
  });
}

aclError aclrtSynchronizeDevice() {
  return Attempt(__func__, [] {
    ++tally().waits;
    for (auto& [owner, queue] : machine().streams) {
      if (owner.first == CurrentDevice()) Finish(queue);
    }
  });
}

aclError aclrtSynchronizeStream(aclrtStream stream) {
  return Attempt(__func__, [&] { FinishStream(stream); });
}

aclError aclrtMalloc(void** memory, size_t bytes, aclrtMemMallocPolicy /*policy*/) {
  return Attempt(__func__, [&] {
    Require(bytes > 0, "an allocation must not be empty");
    *memory = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    // NaN in every floating type, and -1 as an index.
    machine().memory[static_cast<std::byte*>(*memory)] = {bytes, {bytes, std::byte{0xFF}}};
    tally().allocated_bytes += static_cast<int64_t>(bytes);
  });
}

aclError aclrtFree(void* memory) {
  const auto node = machine().memory.extract(static_cast<std::byte*>(memory));
  if (node.empty()) return kBadParameter;
  if (!node.mapped().bytes.empty()) munmap(memory, node.mapped().size);
  return ACL_SUCCESS;
}

aclError aclrtMallocHost(void** memory, size_t bytes) {
  return Attempt(__func__, [&] {
    CurrentDevice();
    *memory = machine().pinned.emplace_back((bytes - 1) / sizeof(Line) + 1).data();
    std::memset(*memory, -1, bytes);
  });
}

aclError aclrtMemcpy(void* to, size_t room, const void* from, size_t bytes, aclrtMemcpyKind kind) {
  return Attempt(__func__, [&] {
    ++tally().waits;
    Transfer(to, room, from, bytes, kind)();
  });
}

aclError aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t bytes,
                          aclrtMemcpyKind kind, aclrtStream stream) {
  return Attempt(__func__, [&] {
    for (const void* address : {from, static_cast<const void*>(to)}) {
      Require(reinterpret_cast<uintptr_t>(address) % kCopyAlignment == 0,
              "both ends of a queued copy must be aligned to 64 bytes");
    }
    if (kind == ACL_MEMCPY_HOST_TO_BUF_TO_DEVICE) {
      Require(0 < bytes && bytes <= room, "the copy must fit its destination");
      ++tally().uploads;
      const auto* first = static_cast<const std::byte*>(from);
      return Enqueue(stream, [to, kept = std::vector(first, first + bytes)] {
        std::ranges::copy(kept, Backing(to, kept.size()));
      });
    }
    Enqueue(stream, Transfer(to, room, from, bytes, kind));
    if (!IsPinned(kind == ACL_MEMCPY_HOST_TO_DEVICE ? from : to)) FinishStream(stream);
  });
}
