// libFuzzer's entry.
#include "fuzz.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  TryCall({data, size}, {.struct_size = sizeof(ferrule_context)});
  return 0;
}
