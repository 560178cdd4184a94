// The Ascend back end through the C ABI: what a context says, and how a bad index comes back.
#include <array>
#include <thread>

#include "../native/expect.h"
#include "device_memory.h"

namespace {

using Floats = std::array<float, 4>;
constexpr Floats kStart = {1, 2, 3, 4};
constexpr Floats kTurned = {-3, -4, 1, 2};

// One token, and a table of one row that turns it by a quarter.
class Session {
 public:
  explicit Session(int64_t device = 0) {
    context.device = device;
    memory_.LendTo(context);
  }

  ferrule_status Turn(int64_t position) {
    static constexpr int64_t kShape[] = {1, 4};
    const ferrule_tensor positions = {memory_.Upload(&position, 8), FERRULE_I64, 1, kShape};
    const ferrule_tensor query = {query_, FERRULE_F32, 2, kShape};
    const ferrule_tensor table = {table_, FERRULE_F32, 2, kShape};
    const ferrule_rotary_embedding_args args = {sizeof args, &positions, &query, nullptr,
                                                4,           &table,     1};
    acl_double_reset(0);
    return ferrule_rotary_embedding(&context, &args);
  }

  Floats Query() const {
    Floats values;
    Download(values.data(), query_, sizeof values);
    return values;
  }

  ferrule_context context = {.struct_size = sizeof context, .backend = FERRULE_BACKEND_ASCEND};

 private:
  DeviceMemory memory_;
  char* query_ = memory_.Upload(kStart.data(), sizeof kStart);
  char* table_ = memory_.Upload(Floats{0, 0, 1, 1}.data(), sizeof(Floats));
};

int32_t CurrentDevice() {
  int32_t device = -1;
  aclrtGetDevice(&device);
  return device;
}

void WorkIsQueuedOnTheContextsDeviceAndStream() {
  int stream = 0;
  Session session(1);
  session.context.stream = &stream;
  aclrtSetDevice(0);
  Expect(session.Turn(0) == FERRULE_OK && CurrentDevice() == 0);
  aclrtSynchronizeDevice();
  aclrtSetDevice(1);
  aclrtSynchronizeStream(nullptr);
  Expect(session.Query() == kStart);
  aclrtSynchronizeStream(&stream);
  Expect(session.Query() == kTurned);
  aclrtSetDevice(0);
}

void ABadContextIsRefused() {
  ExpectRefusal(Session(2).Turn(0), FERRULE_INVALID_ARGUMENT, "device is 2, expected 0 to 1");
  Session session;
  session.context.allocate_scratch = nullptr;
  ExpectRefusal(session.Turn(0), FERRULE_INVALID_ARGUMENT, "allocate_scratch is null");
  Session skewed;
  alignas(64) int64_t words[2] = {};
  skewed.context.index_flag = &words[1];
  ExpectRefusal(skewed.Turn(0), FERRULE_INVALID_ARGUMENT, "index_flag has address");
}

void AGoodCallDoesNotHideTheBadOneBeforeIt() {
  Session session;
  Expect(session.Turn(1) == FERRULE_OK && session.Turn(0) == FERRULE_OK);
  aclrtSynchronizeDevice();
  ExpectRefusal(session.Turn(0), FERRULE_INVALID_INDEX, "rotary_embedding skipped");
  Expect(acl_double_tally().launches == 0);
  Expect(ferrule_synchronize(&session.context) == FERRULE_OK && session.Query() == kTurned);
}

void AFlagBelongsToItsThreadOrItsContext() {
  Session session;
  std::thread([&] {
    session.Turn(-1);
    Expect(CurrentDevice() == 0);
  }).join();
  Expect(ferrule_synchronize(&session.context) == FERRULE_OK);

  void* pinned = nullptr;
  aclrtMallocHost(&pinned, sizeof(int64_t));
  int64_t& flag = *(session.context.index_flag = static_cast<int64_t*>(pinned)) = 0;
  std::thread([&] { session.Turn(-1); }).join();
  Expect(acl_double_tally().waits == 0 && flag == 0);
  aclrtSynchronizeDevice();
  Expect(flag != 0);
  Expect(ferrule_synchronize(&session.context) == FERRULE_INVALID_INDEX && flag == 0);
}

void TheLibrarysOwnCallsPassOnAFailure() {
  int32_t count = 0;
  Expect(ferrule_device_count(FERRULE_BACKEND_ASCEND, &count) == FERRULE_OK && count == 2);
  acl_double_reset(1);
  ExpectRefusal(ferrule_device_count(FERRULE_BACKEND_ASCEND, &count), FERRULE_UNSUPPORTED,
                "found no NPU with a working driver ([aclrtGetDeviceCount: it was told to fail])");
  const Session session;
  acl_double_reset(2);
  ExpectRefusal(ferrule_synchronize(&session.context), FERRULE_INTERNAL_ERROR,
                "[aclrtSynchronizeDevice: it was told to fail]");
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape): the test fails either way.
  WorkIsQueuedOnTheContextsDeviceAndStream();
  ABadContextIsRefused();
  AGoodCallDoesNotHideTheBadOneBeforeIt();
  AFlagBelongsToItsThreadOrItsContext();
  TheLibrarysOwnCallsPassOnAFailure();
  return Verdict();
}
