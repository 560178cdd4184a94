// The case runner's way to an emulated GPU, whose memory is the host's.
#include <sanitizer/asan_interface.h>

#include "call.h"

ferrule_status RunOnDevice(Operator op, Call& call, std::ostream& /*notes*/) {
  // Device memory is not for the host to read.
  for (const Buffer& buffer : call.buffers) ASAN_POISON_MEMORY_REGION(buffer.data, buffer.size);
  const ferrule_status status = op(call);
  for (const Buffer& buffer : call.buffers) ASAN_UNPOISON_MEMORY_REGION(buffer.data, buffer.size);
  return status == FERRULE_OK ? ferrule_synchronize(&call.context) : status;
}
