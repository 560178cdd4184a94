"""Rotary embedding, the paged cache and attention."""

from typing import Any, Literal

from ferrule import _native
from ferrule._operators import Tensor, TensorT, modules, traced

__all__ = ["paged_attention", "reshape_and_cache_flash", "rope_and_cache", "rotary_embedding"]

CacheType = Literal["auto", "fp8", "fp8_e4m3", "fp8_e5m2"]


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    """Rotate each head of query and key, in place, by the angles of its token's position.

    Pair ``i`` of a head becomes ``(a * cos[i] - b * sin[i], b * cos[i] + a * sin[i])``.

    Args:
        positions: ``[tokens]`` or ``[batch, sequence]``; int32 or int64. Rows of cos_sin_cache.
        query: positions' shape followed by ``[heads * head_size]`` or ``[heads, head_size]``;
            float32, float16 or bfloat16.
        key: Like query, with its own head count and strides. None rotates query alone.
        head_size: The elements in a head.
        cos_sin_cache: ``[positions, width]``, of any floating type: ``width / 2`` cosines, then as
            many sines. ``width`` elements of each head turn, and the others are left alone.
        is_neox: True pairs element ``i`` with ``i + width / 2``; False, ``2i`` with ``2i + 1``.
        rope_dim_offset: Where in a head the elements that turn start.
        inverse: Negate the sines, which undoes the rotation.
    """
    compiler = modules.get("torch.compiler")
    operators = traced() if compiler and compiler.is_dynamo_compiling() else _native
    operators.rotary_embedding(
        positions, query, key, head_size, cos_sin_cache, is_neox, rope_dim_offset, inverse
    )


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: CacheType = "auto",
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Write tokens to a paged cache: ``key_cache[slot // block_size, slot % block_size] = key[t]``.

    Likewise for values, with ``slot = slot_mapping[t]``. An fp8 cache stores ``x / scale``, rounded
    to nearest even and saturating.

    Args:
        key: ``[tokens, heads, dim]``; float32, float16 or bfloat16. Further tokens are ignored.
        value: Like key, with its own dim.
        key_cache: ``[blocks, block_size, heads, dim]``, with any strides. For an HND or packed
            cache, pass the view that has these axes.
        value_cache: Like key_cache, with value's dim.
        slot_mapping: ``[tokens]``; int32 or int64. A token with a negative slot is skipped.
        kv_cache_dtype: "auto" for caches of key's type. "fp8" (or "fp8_e4m3") and "fp8_e5m2" for
            caches of that type or of uint8.
        k_scale: For fp8 keys: float32, one value or ``[heads]``. By default 1.
        v_scale: The same for values.
    """
    compiler = modules.get("torch.compiler")
    operators = traced() if compiler and compiler.is_dynamo_compiling() else _native
    operators.reshape_and_cache_flash(
        key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale
    )


def rope_and_cache(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos_sin_cache: Tensor,
    is_neox: bool,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: CacheType = "auto",
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Do `rotary_embedding` and then `reshape_and_cache_flash`, to the bit, in one pass.

    positions is ``[tokens]``. query, key and value are each ``[tokens, heads * dim]`` or
    ``[tokens, heads, dim]``. The head size is key_cache's last axis.
    """
    compiler = modules.get("torch.compiler")
    operators = traced() if compiler and compiler.is_dynamo_compiling() else _native
    operators.rope_and_cache(
        positions,
        query,
        key,
        value,
        cos_sin_cache,
        is_neox,
        key_cache,
        value_cache,
        slot_mapping,
        kv_cache_dtype,
        k_scale,
        v_scale,
    )


def paged_attention(
    query: TensorT,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    kv_cache_dtype: CacheType = "auto",
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    return_lse: bool = False,
    out: TensorT | None = None,
) -> Any:
    """Attend over a paged cache: ``softmax(scale * query @ keys.T) @ values`` for each sequence.

    A sequence's queries are its last tokens, whose keys and values are in the cache already. A
    query that sees no key, or belongs to no sequence, gives zeros.

    Args:
        query: ``[tokens, heads, dim]``; float32, float16 or bfloat16. dim is at most 256.
        key_cache: ``[blocks, block_size, kv_heads, dim]``, as `reshape_and_cache_flash` writes it.
            Query head ``h`` uses KV head ``h // (heads // kv_heads)``.
        value_cache: Like key_cache, with its own dim.
        block_table: ``[sequences, most blocks]``; int32 or int64. Only the entries of keys that
            are seen are read.
        seq_lens: ``[sequences]``: each one's keys, the new ones included. With an NPU, this
            and cu_seqlens_q stay on the CPU.
        cu_seqlens_q: ``[sequences + 1]``: where each starts in query, from 0, and where the last
            ends. None means one token a sequence.
        scale: By default ``dim ** -0.5``.
        causal: False lets a query see later keys too.
        window: How many keys a query sees, counting back from its own.
        softcap: Scores become ``softcap * tanh(score / softcap)``. None or 0 leaves them.
        alibi_slopes: float32 ``[heads]``. Scores then get ``slope * (key_pos - query_pos)``.
        kv_cache_dtype: What the caches were written with, like k_scale and v_scale.
        return_lse: Also return the log of each softmax's denominator: float32 ``[tokens, heads]``.
        out: Where to write: ``[tokens, heads, value_cache's dim]``, of query's type.

    Returns:
        ``out`` or a new array, or with return_lse a pair.
    """
    compiler = modules.get("torch.compiler")
    operators = traced() if compiler and compiler.is_dynamo_compiling() else _native
    return operators.paged_attention(
        query,
        key_cache,
        value_cache,
        block_table,
        seq_lens,
        cu_seqlens_q,
        scale,
        causal,
        window,
        softcap,
        alibi_slopes,
        kv_cache_dtype,
        k_scale,
        v_scale,
        return_lse,
        out,
        None,
    )
