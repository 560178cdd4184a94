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

// A field of an argument struct, from the argument of its name.
#define IN(name) .name = call[#name]
#define TENSOR(name) .name##_tensor = call[#name]
#define DROPOUT                                                                          \
  IN(dropout_prob), .is_inference = !int32_t{call["is_training"]}, IN(seed), IN(offset), \
      TENSOR(seed), TENSOR(offset)
#define OPERATOR(name, ...)                                                        \
  {#name, [](const Call& call) {                                                   \
     const ferrule_##name##_args args = {.struct_size = sizeof args, __VA_ARGS__}; \
     return ferrule_##name(&call.context, &args);                                  \
   }}

Operator FindOperator(const std::string& name) {
  static const std::map<std::string, Operator> operators = {
      OPERATOR(softmax, IN(x), IN(out), IN(dim)),
      OPERATOR(causal_softmax, IN(x), IN(out)),
      OPERATOR(softmax_dropout, IN(input), IN(mask), IN(bias), IN(out), IN(probabilities), DROPOUT),
      OPERATOR(softmax_backward, IN(grad_out), IN(probabilities), IN(out), IN(dim)),
      OPERATOR(causal_softmax_backward, IN(grad_out), IN(probabilities), IN(out)),
      OPERATOR(softmax_dropout_backward, IN(grad_out), IN(probabilities), IN(out), IN(grad_mask),
               IN(grad_bias), DROPOUT),
      OPERATOR(rms_norm, IN(x), IN(weight), IN(out), IN(eps)),
      OPERATOR(layer_norm, IN(x), IN(weight), IN(bias), IN(out), IN(eps)),
      OPERATOR(rms_norm_backward, IN(grad_out), IN(x), IN(weight), IN(out), IN(grad_weight),
               IN(eps)),
      OPERATOR(layer_norm_backward, IN(grad_out), IN(x), IN(weight), IN(out), IN(grad_weight),
               IN(grad_bias), IN(eps)),
      OPERATOR(rotary_embedding, IN(positions), IN(query), IN(key), IN(head_size),
               IN(cos_sin_cache), IN(is_neox), IN(inverse), IN(rope_dim_offset)),
      OPERATOR(reshape_and_cache_flash, IN(key), IN(value), IN(key_cache), IN(value_cache),
               IN(slot_mapping), IN(kv_cache_dtype), IN(k_scale), IN(v_scale)),
      OPERATOR(fused_add_rms_norm, IN(x), IN(residual), IN(weight), IN(eps)),
      OPERATOR(silu_and_mul, IN(x), IN(out)),
      OPERATOR(gelu_and_mul, IN(x), IN(out), IN(approximate)),
      OPERATOR(gelu, IN(x), IN(out), IN(approximate)),
      OPERATOR(linear, IN(x), IN(weight), IN(bias), IN(out)),
      OPERATOR(rope_and_cache, IN(positions), IN(query), IN(key), IN(value), IN(cos_sin_cache),
               IN(is_neox), IN(key_cache), IN(value_cache), IN(slot_mapping), IN(kv_cache_dtype),
               IN(k_scale), IN(v_scale)),
      OPERATOR(paged_attention, IN(query), IN(key_cache), IN(value_cache), IN(block_table),
               IN(seq_lens), IN(cu_seqlens_q), IN(out), IN(lse), IN(scale), IN(scale_is_given),
               IN(is_bidirectional), IN(window), IN(softcap), IN(alibi_slopes), IN(kv_cache_dtype),
               IN(k_scale), IN(v_scale)),
      OPERATOR(sample, IN(logits), IN(out), IN(temperature), IN(top_k), IN(top_p), IN(seed),
               IN(offset), TENSOR(temperature), TENSOR(top_k), TENSOR(top_p), TENSOR(seed),
               TENSOR(offset)),
  };
  return operators.at(name);
}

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
      call.buffers.emplace_back(std::cin);
    } else if (word == "tensor") {
      call.ReadTensor(std::cin);
    } else if (word == "scalar") {
      std::cin >> name;
      std::cin >> call.scalars[name];
    } else {
      std::string target;
      std::cin >> name >> target;
      ferrule_status status = FERRULE_OK;
      if (devices.contains(target)) {
        call.context = devices.at(target);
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
