// The case runner's way to the Ascend double. Its notes are the double's tally of the call, and the
// setting `failing_call` names a vendor call that is to fail.
#include "../native/call.h"
#include "device_memory.h"

ferrule_status RunOnDevice(Operator op, Call& call, std::ostream& notes) {
  DeviceMemory memory;
  std::vector<char*> copies;
  copies.reserve(call.buffers.size());
  for (const Buffer& buffer : call.buffers) {
    copies.push_back(memory.Upload(buffer.data, buffer.size, buffer.misalignment));
  }
  for (auto& [name, tensor] : call.tensors) {
    const bool stays_on_the_host = name == "seq_lens" || name == "cu_seqlens_q";
    if (!stays_on_the_host) tensor.view.data = copies[tensor.buffer] + tensor.offset;
  }
  memory.LendTo(call.context);

  acl_double_reset(call["failing_call"]);
  const ferrule_status status = op(call);
  const Tally tally = acl_double_tally();
  acl_double_reset(0);
  notes << "launches=" << tally.launches << " waits=" << tally.waits << " copies=" << tally.copies
        << " copied_bytes=" << tally.copied_bytes << " uploads=" << tally.uploads
        << " scratch_bytes=" << tally.allocated_bytes << " handles=" << tally.handles
        << " failed=" << (tally.failed ? tally.failed : "");

  const ferrule_status finished = ferrule_synchronize(&call.context);
  for (size_t i = 0; i < copies.size(); ++i) {
    Download(call.buffers[i].data, copies[i], call.buffers[i].size);
  }
  return status == FERRULE_OK ? finished : status;
}
