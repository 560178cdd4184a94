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

const char* Explain(int64_t flag) {
  switch (static_cast<BadIndex>(flag)) {
    case BadIndex::kPosition:
      return "rope_and_cache or rotary_embedding skipped a token: positions has a value out of "
             "range, expected one of cos_sin_cache's rows";
    case BadIndex::kSlot:
      return "rope_and_cache or reshape_and_cache_flash skipped a token: slot_mapping has a value "
             "out of range, expected less than the caches' blocks * block_size";
    case BadIndex::kBlock:
      return "paged_attention skipped a token: block_table has a value out of range, expected one "
             "of the caches' blocks";
    default:
      return "sample skipped a row: logits has NaN or no finite value there, or its temperature, "
             "top_k or top_p is out of range";
  }
}

}  // namespace

void RaiseIndexFlag(Plan& plan, BadIndex kind, const Tensor& is_bad) {
  std::optional<Tensor>& copy = plan.index_flag();
  if (!copy) {
    int64_t* flag = ThreadWord::For(plan.context(), Pin);
    if (reinterpret_cast<uintptr_t>(flag) % 64 != 0) {
      Refuse(FERRULE_INVALID_ARGUMENT, "context.index_flag has address ", static_cast<void*>(flag),
             ", expected a multiple of 64 on Ascend");
    }
    copy = plan.Empty({1}, ACL_INT64);
    plan.AddCopy(copy->data, flag, sizeof *flag, ACL_MEMCPY_HOST_TO_DEVICE);
  }
  FillWhere(plan, *copy, Largest(plan, is_bad.Flat(), 0), static_cast<int64_t>(kind));
}

void ReturnIndexFlag(Plan& plan) {
  if (const std::optional<Tensor>& copy = plan.index_flag()) {
    plan.AddCopy(ThreadWord::For(plan.context(), Pin), copy->data, sizeof(int64_t),
                 ACL_MEMCPY_DEVICE_TO_HOST);
  }
}

void ReportIndexFlag(const Context& context) {
  std::atomic_ref flag(*ThreadWord::For(context, Pin));
  if (flag != 0) Refuse(FERRULE_INVALID_INDEX, "an earlier ", Explain(flag.exchange(0)));
}

}  // namespace ferrule::ascend
