// Rotary embedding, the paged cache and attention.
#include <string_view>

#include "operators.h"

namespace ferrule::python {
namespace {

template <class Args>
void ReadCacheType(Call& call, handle kv_cache_dtype, handle k_scale, handle v_scale, Args& args) {
  args.kv_cache_dtype = call.String("kv_cache_dtype", kv_cache_dtype);
  if (std::string_view(args.kv_cache_dtype) == "auto") return;
  args.k_scale = call.ScaleOrTensor("k_scale", k_scale, args.k_scale_value);
  args.v_scale = call.ScaleOrTensor("v_scale", v_scale, args.v_scale_value);
}

nb::object RotaryEmbedding(handle positions, handle query, handle key, handle head_size,
                           handle cos_sin_cache, handle is_neox, handle rope_dim_offset,
                           handle inverse) {
  Call call("rotary_embedding");
  const Tensor& queries = call.Output("query", query);
  const Tensor* keys = key.is_none() ? nullptr : &call.Output("key", key);
  return call.Run(ferrule_rotary_embedding,
                  {.positions = &call.Input("positions", positions).view,
                   .query = &queries.view,
                   .key = keys != nullptr ? &keys->view : nullptr,
                   .head_size = call.Integer("head_size", head_size),
                   .cos_sin_cache = &call.Input("cos_sin_cache", cos_sin_cache).view,
                   .is_neox = call.Flag("is_neox", is_neox),
                   .inverse = call.Flag("inverse", inverse),
                   .rope_dim_offset = call.Integer("rope_dim_offset", rope_dim_offset)},
                  queries.Elements() + (keys != nullptr ? keys->Elements() : 0));
}

nb::object ReshapeAndCacheFlash(handle key, handle value, handle key_cache, handle value_cache,
                                handle slot_mapping, handle kv_cache_dtype, handle k_scale,
                                handle v_scale) {
  Call call("reshape_and_cache_flash");
  const Tensor& keys = call.Input("key", key);
  const Tensor& values = call.Input("value", value);
  ferrule_reshape_and_cache_flash_args args = {
      .key = &keys.view,
      .value = &values.view,
      .key_cache = &call.Output("key_cache", key_cache).view,
      .value_cache = &call.Output("value_cache", value_cache).view,
      .slot_mapping = &call.Input("slot_mapping", slot_mapping).view};
  ReadCacheType(call, kv_cache_dtype, k_scale, v_scale, args);
  return call.Run(ferrule_reshape_and_cache_flash, args, keys.Elements() + values.Elements());
}

nb::object RopeAndCache(handle positions, handle query, handle key, handle value,
                        handle cos_sin_cache, handle is_neox, handle key_cache, handle value_cache,
                        handle slot_mapping, handle kv_cache_dtype, handle k_scale,
                        handle v_scale) {
  Call call("rope_and_cache");
  const Tensor& queries = call.Output("query", query);
  const Tensor& keys = call.Output("key", key);
  ferrule_rope_and_cache_args args = {
      .positions = &call.Input("positions", positions).view,
      .query = &queries.view,
      .key = &keys.view,
      .value = &call.Input("value", value).view,
      .cos_sin_cache = &call.Input("cos_sin_cache", cos_sin_cache).view,
      .is_neox = call.Flag("is_neox", is_neox),
      .key_cache = &call.Output("key_cache", key_cache).view,
      .value_cache = &call.Output("value_cache", value_cache).view,
      .slot_mapping = &call.Input("slot_mapping", slot_mapping).view};
  ReadCacheType(call, kv_cache_dtype, k_scale, v_scale, args);
  return call.Run(ferrule_rope_and_cache, args, queries.Elements() + 2 * keys.Elements());
}

nb::object PagedAttention(handle query, handle key_cache, handle value_cache, handle block_table,
                          handle seq_lens, handle cu_seqlens_q, handle scale, handle causal,
                          handle window, handle softcap, handle alibi_slopes, handle kv_cache_dtype,
                          handle k_scale, handle v_scale, handle return_lse, handle out,
                          handle lse) {
  Call call("paged_attention");
  const Tensor& queries = call.Input("query", query);
  const Tensor& keys = call.Input("key_cache", key_cache);
  const Tensor& values = call.Input("value_cache", value_cache);
  ferrule_paged_attention_args args = {
      .query = &queries.view,
      .key_cache = &keys.view,
      .value_cache = &values.view,
      .block_table = &call.Input("block_table", block_table).view,
      .seq_lens = call.Lengths("seq_lens", seq_lens),
      .cu_seqlens_q = cu_seqlens_q.is_none() ? nullptr : call.Lengths("cu_seqlens_q", cu_seqlens_q),
      .scale = scale.is_none() ? 0 : call.Real("scale", scale),
      .scale_is_given = !scale.is_none(),
      .is_bidirectional = !call.Flag("causal", causal),
      .window = window.is_none() ? 0 : call.Integer("window", window),
      .softcap = softcap.is_none() ? 0 : call.Real("softcap", softcap),
      .alibi_slopes = call.OptionalInput("alibi_slopes", alibi_slopes)};
  call.RefuseZero("window", window, !window.is_none() && args.window == 0, "1 or more, or None");
  ReadCacheType(call, kv_cache_dtype, k_scale, v_scale, args);
  args.out = &call.Result(queries, out, Form(queries).WithLastAxis(values.Length(3))).view;
  if (call.Flag("return_lse", return_lse))
    args.lse = &call.Result(queries, lse, Form(queries).WithoutLastAxis(FERRULE_F32)).view;
  return call.Run(ferrule_paged_attention, args, queries.Elements() + keys.Elements());
}

}  // namespace

void DefineAttentionOperators(nb::module_& module) {
  DefineOperator(module, "rotary_embedding", RotaryEmbedding);
  DefineOperator(module, "reshape_and_cache_flash", ReshapeAndCacheFlash);
  DefineOperator(module, "rope_and_cache", RopeAndCache);
  DefineOperator(module, "paged_attention", PagedAttention);
}

}  // namespace ferrule::python
