"""The way that calls take while autograd records them or torch.compile traces them.

It is imported by the first such call. Other calls go straight to the kernels.
"""

from typing import Any

import torch
from torch import Tensor

from ferrule._torch.derivatives import from_result, of_norm
from ferrule._torch.dropout import SoftmaxDropout, draw_seed
from ferrule._torch.registry import Operator

_OUT = "Tensor(a!) out"
_SOFTMAX = f"Tensor x, SymInt dim, ScalarType? dtype, {_OUT}"
_GRADIENT = "Tensor grad_out, Tensor result"
_DROPOUT = "float dropout_prob, bool is_training"
_BITS = "Tensor seed, Tensor offset"
_NORM_GRADIENT = f"Tensor grad_out, Tensor x, Tensor? weight, float eps, {_OUT}"
_CACHE_TYPE = "str kv_cache_dtype, Tensor? k_scale, Tensor? v_scale"
_CACHE_WRITE = f"Tensor(c!) key_cache, Tensor(d!) value_cache, Tensor slot_mapping, {_CACHE_TYPE}"


def _of_type(x: Tensor, _dim: int, dtype: torch.dtype | None, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _with_last_axis(model: Tensor, length: int) -> Tensor:
    return model.new_empty((*model.shape[:-1], length))


def _halved(x: Tensor, *_: Any) -> Tensor:
    return _with_last_axis(x, x.shape[-1] // 2)


softmax = from_result(Operator("softmax", _SOFTMAX, _of_type))
Operator("softmax_backward", f"{_GRADIENT}, SymInt dim, {_OUT}")
log_softmax = from_result(Operator("log_softmax", _SOFTMAX, _of_type))
Operator("log_softmax_backward", f"{_GRADIENT}, SymInt dim, {_OUT}")
causal_softmax = from_result(Operator("causal_softmax", f"Tensor x, {_OUT}"))
Operator("causal_softmax_backward", f"{_GRADIENT}, {_OUT}")
softmax_dropout = SoftmaxDropout(
    f"Tensor input, {_DROPOUT}, Tensor? mask, Tensor? bias, bool inplace, {_BITS}, "
    f"Tensor(b!)? probabilities, {_OUT}"
)
Operator(
    "softmax_dropout_backward",
    f"{_GRADIENT}, {_DROPOUT}, {_BITS}, {_OUT}, Tensor(b!)? grad_mask, Tensor(c!)? grad_bias",
)

rms_norm = of_norm(Operator("rms_norm", f"Tensor x, Tensor? weight, float eps, {_OUT}"))
Operator("rms_norm_backward", f"{_NORM_GRADIENT}, Tensor(b!)? grad_weight")
layer_norm = of_norm(
    Operator("layer_norm", f"Tensor x, Tensor? weight, Tensor? bias, float eps, {_OUT}")
)
Operator("layer_norm_backward", f"{_NORM_GRADIENT}, Tensor(b!)? grad_weight, Tensor(c!)? grad_bias")
fused_add_rms_norm = Operator(
    "fused_add_rms_norm", "Tensor(a!) x, Tensor(b!) residual, Tensor? weight, float eps"
)

silu_and_mul = Operator("silu_and_mul", f"Tensor x, {_OUT}", _halved)
gelu_and_mul = Operator("gelu_and_mul", f"Tensor x, str approximate, {_OUT}", _halved)
gelu = Operator("gelu", f"Tensor x, str approximate, {_OUT}")
linear = Operator(
    "linear",
    f"Tensor x, Tensor weight, Tensor? bias, {_OUT}",
    lambda x, weight, *_: _with_last_axis(x, weight.shape[0]),
)

rotary_embedding = Operator(
    "rotary_embedding",
    "Tensor positions, Tensor(a!) query, Tensor(b!)? key, SymInt head_size, Tensor cos_sin_cache, "
    "bool is_neox, SymInt rope_dim_offset, bool inverse",
)
reshape_and_cache_flash = Operator(
    "reshape_and_cache_flash", f"Tensor key, Tensor value, {_CACHE_WRITE}"
)
rope_and_cache = Operator(
    "rope_and_cache",
    "Tensor positions, Tensor(a!) query, Tensor(b!) key, Tensor value, Tensor cos_sin_cache, "
    f"bool is_neox, {_CACHE_WRITE}",
)
_attention = Operator(
    "paged_attention",
    "Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor seq_lens, "
    "Tensor? cu_seqlens_q, float? scale, bool causal, SymInt? window, float? softcap, "
    f"Tensor? alibi_slopes, {_CACHE_TYPE}, bool return_lse, {_OUT}, Tensor(b!)? lse",
    lambda query, _keys, values, *_: _with_last_axis(query, values.shape[-1]),
)
_sample = Operator(
    "sample",
    f"Tensor logits, Tensor temperature, Tensor top_k, Tensor top_p, {_BITS}, {_OUT}",
    lambda logits, *_: logits.new_empty(logits.shape[:-1], dtype=torch.int64),
)


def paged_attention(query: Tensor, *rest: Any) -> Any:
    *settings, return_lse, out, _ = rest
    lse = query.new_empty(query.shape[:-1], dtype=torch.float32) if return_lse else None
    out = _attention(query, *settings, return_lse, out, lse)
    return (out, lse) if return_lse else out


def sample(logits: Tensor, temperature: Any, top_k: Any, top_p: Any, seed: Any, *rest: Any) -> Any:
    if seed is None:
        greedy = (not isinstance(temperature, Tensor) and temperature == 0) or (
            not isinstance(top_k, Tensor) and top_k == 1
        )
        seed = 0 if greedy else draw_seed(logits)
    return _sample(logits, temperature, top_k, top_p, seed, *rest)
