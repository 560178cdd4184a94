"""The operators that have no derivative, for torch.compile.

Each is registered once, in the form that writes to `out`. Its result is allocated in traced code.
"""

from typing import Any

import torch
from torch import Tensor

from ferrule import _native
from ferrule._torch.arguments import held, own_bits, refuse_gradient

__all__ = [
    "fused_add_rms_norm",
    "gelu",
    "gelu_and_mul",
    "linear",
    "paged_attention",
    "reshape_and_cache_flash",
    "rope_and_cache",
    "rotary_embedding",
    "sample",
    "silu_and_mul",
]

_CACHE_TYPE = "str kv_cache_dtype, Tensor? k_scale, Tensor? v_scale"
_CACHE_WRITE = f"Tensor(c!) key_cache, Tensor(d!) value_cache, Tensor slot_mapping, {_CACHE_TYPE}"
_PARAMETERS = {
    "fused_add_rms_norm": "Tensor(a!) x, Tensor(b!) residual, Tensor? weight, float eps",
    "silu_and_mul": "Tensor x, Tensor(a!) out",
    "gelu_and_mul": "Tensor x, str approximate, Tensor(a!) out",
    "gelu": "Tensor x, str approximate, Tensor(a!) out",
    "linear": "Tensor x, Tensor weight, Tensor? bias, Tensor(a!) out",
    "rotary_embedding": "Tensor positions, Tensor(a!) query, Tensor(b!)? key, SymInt head_size, "
    "Tensor cos_sin_cache, bool is_neox, SymInt rope_dim_offset, bool inverse",
    "reshape_and_cache_flash": f"Tensor key, Tensor value, {_CACHE_WRITE}",
    "rope_and_cache": "Tensor positions, Tensor(a!) query, Tensor(b!) key, Tensor value, "
    f"Tensor cos_sin_cache, bool is_neox, {_CACHE_WRITE}",
    "paged_attention": "Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, "
    "Tensor seq_lens, Tensor? cu_seqlens_q, float? scale, bool causal, SymInt? window, "
    f"float? softcap, Tensor? alibi_slopes, {_CACHE_TYPE}, bool return_lse, Tensor(a!) out, "
    "Tensor(b!)? lse",
    "sample": "Tensor logits, Tensor temperature, Tensor top_k, Tensor top_p, Tensor seed, "
    "Tensor offset, Tensor(a!) out",
}


def _register(name: str, parameters: str) -> None:
    kernel = getattr(_native, name)

    def run(*arguments: Any) -> None:
        kernel(*arguments)

    written = [words.split()[1] for words in parameters.split(", ") if "!" in words]
    torch.library.custom_op(
        f"ferrule::{name}", run, mutates_args=written, schema=f"({parameters}) -> ()"
    )


for _name, _parameters in _PARAMETERS.items():
    _register(_name, _parameters)


def _call(name: str, *arguments: Any) -> None:
    names = [words.split()[1] for words in _PARAMETERS[name].split(", ")]
    refuse_gradient(
        name, "this operator has no derivative", **dict(zip(names, arguments, strict=True))
    )
    getattr(torch.ops.ferrule, name)(*arguments)


def _with_last_axis(model: Tensor, length: int, out: Tensor | None) -> Tensor:
    return model.new_empty((*model.shape[:-1], length)) if out is None else out


def _held_scales(model: Tensor, *scales: Any) -> list[Any]:
    return [held(model, scale, torch.float32) for scale in scales]


def fused_add_rms_norm(*arguments: Any) -> None:
    _call("fused_add_rms_norm", *arguments)


def silu_and_mul(x: Tensor, out: Tensor | None) -> Tensor:
    out = _with_last_axis(x, x.shape[-1] // 2, out)
    _call("silu_and_mul", x, out)
    return out


def gelu_and_mul(x: Tensor, approximate: str, out: Tensor | None) -> Tensor:
    out = _with_last_axis(x, x.shape[-1] // 2, out)
    _call("gelu_and_mul", x, approximate, out)
    return out


def gelu(x: Tensor, approximate: str, out: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape) if out is None else out
    _call("gelu", x, approximate, out)
    return out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    out = _with_last_axis(x, weight.shape[0], out)
    _call("linear", x, weight, bias, out)
    return out


def rotary_embedding(*arguments: Any) -> None:
    _call("rotary_embedding", *arguments)


def reshape_and_cache_flash(*arguments: Any) -> None:
    _call("reshape_and_cache_flash", *arguments[:-2], *_held_scales(arguments[0], *arguments[-2:]))


def rope_and_cache(*arguments: Any) -> None:
    _call("rope_and_cache", *arguments[:-2], *_held_scales(arguments[0], *arguments[-2:]))


def paged_attention(query: Tensor, key_cache: Tensor, value_cache: Tensor, *rest: Any) -> Any:
    *settings, k_scale, v_scale, return_lse, out, _ = rest
    out = _with_last_axis(query, value_cache.shape[-1], out)
    lse = query.new_empty(query.shape[:-1], dtype=torch.float32) if return_lse else None
    scales = _held_scales(query, k_scale, v_scale)
    _call(
        "paged_attention", query, key_cache, value_cache, *settings, *scales, return_lse, out, lse
    )
    return (out, lse) if return_lse else out


def sample(
    logits: Tensor,
    temperature: Any,
    top_k: Any,
    top_p: Any,
    seed: Any,
    offset: Any,
    out: Tensor | None,
) -> Tensor:
    if seed is None:
        greedy = (not isinstance(temperature, Tensor) and temperature == 0) or (
            not isinstance(top_k, Tensor) and top_k == 1
        )
        seed = 0 if greedy else torch.randint(2**63 - 1, (), device=logits.device)
    out = logits.new_empty(logits.shape[:-1], dtype=torch.int64) if out is None else out
    real = torch.float32 if logits.device.type == "npu" else torch.float64
    settings = (
        held(logits, temperature, real),
        held(logits, top_k, torch.int64),
        held(logits, top_p, real),
    )
    _call("sample", logits, *settings, own_bits(logits, seed), own_bits(logits, offset), out)
    return out
