#include "backends/gpu/index_flag.h"
#include "backends/gpu/runtime.h"
#include "backends/thread_word.h"
#include "core/error.h"

namespace ferrule::gpu {
namespace {

struct Words {
  const char* what;
  const char* expected;
};

// In the order of IndexFlag::Kind.
constexpr Words kWords[] = {
    {"rope_and_cache or rotary_embedding skipped a token: positions has", "one of cos_sin_cache's rows"},
    {"rope_and_cache or reshape_and_cache_flash skipped a token: slot_mapping has",
     "less than the caches' blocks * block_size"},
    {"paged_attention skipped every token: cu_seqlens_q has",
     "0 first, and no fall or rise past query's tokens"},
    {"paged_attention skipped a sequence: seq_lens has",
     "0 to 2^30, and no more than block_table's blocks hold"},
    {"paged_attention skipped a block: block_table has", "one of the caches' blocks"},
    {"sample skipped a token: a setting is out of range in row",
     "a finite temperature of 0 or more, a top_k of -1 or more, and a top_p above 0 and at most 1"},
    {"sample skipped a token: logits has NaN or no finite value in row", "a token to choose"}};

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
  const Words& words = kWords[kind - 1];
  Refuse(FERRULE_INVALID_INDEX, "an earlier ", words.what, " ", index, beyond, ", expected ",
         words.expected);
}

}  // namespace ferrule::gpu
