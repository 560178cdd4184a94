// Replays calls through the C ABI, for builds that Python cannot load: sanitized or cross-compiled.
// tests/native_runner.py sends them and checks the results, so no case or formula is repeated here.
//
// It first prints a line of its targets: the CPU's, then any devices, such as cuda:0. Then
// each call is a sequence of
//   buffer SIZE MISALIGNMENT, a newline and the bytes
//   tensor NAME BUFFER OFFSET DTYPE RANK SHAPE... STRIDES...
//   scalar NAME VALUE
//   run OPERATOR TARGET
// and the answer is a line of the device's notes, a line of status and message, and then every
// buffer's bytes.
#include <iostream>
#include <map>
#include <string>

#include "call.h"

namespace {

std::map<std::string, ferrule_context> FindDevices() {
  std::map<std::string, ferrule_context> devices;
  for (int32_t backend = 1; const char* name = ferrule_backend_name(backend); ++backend) {
    int32_t count = 0;
    ferrule_device_count(backend, &count);
    for (int32_t device = 0; device < count; ++device) {
      devices[std::string(name) + ":" + std::to_string(device)] = {
          .struct_size = sizeof(ferrule_context), .backend = backend, .device = device};
    }
  }
  return devices;
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape): the test fails either way.
  std::ios::sync_with_stdio(false);
  for (int i = 0; const char* name = ferrule_available_cpu_target(i); ++i) std::cout << name << ' ';
  const auto devices = FindDevices();
  for (const auto& [name, context] : devices) std::cout << name << ' ';
  std::cout << '\n';
  Call call;
  for (std::string word; std::cin >> word;) {
    std::string name;
    if (word == "buffer") {
      call.ReadBuffer(std::cin);
    } else if (word == "tensor") {
      call.ReadTensor(std::cin);
    } else if (word == "scalar") {
      std::cin >> name;
      std::cin >> call.scalars[name];
    } else {
      std::string target;
      std::cin >> name >> target;
      ferrule_status status = FERRULE_OK;
      if (target.contains(':')) {
        if (target != "stress:0") call.context = devices.at(target);
        status = RunOnDevice(FindOperator(name), call, std::cout);
      } else {
        status = ferrule_set_cpu_target(target.c_str());
        if (status == FERRULE_OK) status = FindOperator(name)(call);
      }
      std::cout << '\n'
                << status << ' ' << (status == FERRULE_OK ? "" : ferrule_last_error()) << '\n';
      for (const Buffer& buffer : call.buffers) std::cout.write(buffer.data, buffer.size);
      call = {};
    }
  }
}
