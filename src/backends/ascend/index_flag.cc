#include "backends/ascend/index_flag.h"

#include <atomic>

#include "backends/ascend/operators.h"
#include "backends/thread_word.h"
#include "core/error.h"

namespace ferrule::ascend {
namespace {

void* Pin(size_t bytes) {
  void* memory = nullptr;
  Check(aclrtMallocHost(&memory, bytes), "aclrtMallocHost");
  return memory;
}

}  // namespace

void RaiseIndexFlag(Plan& plan, BadIndex kind, const Tensor& is_bad) {
  int64_t* flag = ThreadWord::For(plan.context(), Pin);
  if (reinterpret_cast<uintptr_t>(flag) % 64 != 0) {
    Refuse(FERRULE_INVALID_ARGUMENT, "context.index_flag has address ", static_cast<void*>(flag),
           ", expected a multiple of 64 on Ascend");
  }
  const Tensor before = plan.Empty({1}, ACL_INT64);
  plan.AddCopy(before.data, flag, sizeof *flag, ACL_MEMCPY_HOST_TO_DEVICE);
  const Tensor after = Largest(plan, Add(plan, before, is_bad, static_cast<int64_t>(kind)), 0);
  plan.AddCopy(flag, after.data, sizeof *flag, ACL_MEMCPY_DEVICE_TO_HOST);
}

void ReportIndexFlag(const Context& context) {
  std::atomic_ref flag(*ThreadWord::For(context, Pin));
  if (flag == 0) return;
  if (flag.exchange(0) < static_cast<int64_t>(BadIndex::kSlot)) {
    Refuse(FERRULE_INVALID_INDEX,
           "an earlier rotary_embedding skipped a token: positions has a value out of range, "
           "expected one of cos_sin_cache's rows");
  }
  Refuse(FERRULE_INVALID_INDEX,
         "an earlier reshape_and_cache_flash skipped a token: slot_mapping has a value out of "
         "range, expected less than the caches' blocks * block_size");
}

}  // namespace ferrule::ascend
