#include "backends/gpu/index_flag.h"
#include "backends/gpu/runtime.h"
#include "backends/thread_word.h"
#include "core/error.h"

namespace ferrule::gpu {
namespace {

void* Pin(size_t bytes) {
  void* memory = nullptr;
  Check(Vendor::AllocatePinned(&memory, bytes), "to pin host memory");
  return memory;
}

}  // namespace

IndexFlag::IndexFlag(const Context& context) : word_(ThreadWord::For(context, Pin)) {}

void IndexFlag::Report() const {
  if (*word_ == 0) return;
  const int64_t word = __atomic_exchange_n(word_, 0, __ATOMIC_RELAXED);
  if (word == 0) return;
  const int64_t kind = word & (kKinds - 1);
  const int64_t index = (word - kind) / kKinds;
  const char* beyond = index == kLargest || index == -kLargest ? " or beyond" : "";
  if (kind == kPosition) {
    Refuse(FERRULE_INVALID_INDEX, "an earlier rotary_embedding skipped a token: positions has ",
           index, beyond, ", expected one of cos_sin_cache's rows");
  }
  Refuse(FERRULE_INVALID_INDEX,
         "an earlier reshape_and_cache_flash skipped a token: slot_mapping has ", index, beyond,
         ", expected less than the caches' blocks * block_size");
}

}  // namespace ferrule::gpu
