// From a call's named arguments to each operator's struct.
#include "call.h"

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
