"""torch_npu's fused operators, on the cases that they can do."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch_npu

from ferrule._bench.contender import Contender

VERSION = torch_npu.__version__
_NAME = "torch_npu"


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float, **_: Any) -> Iterator[Contender]:
    yield Contender(_NAME, lambda: torch_npu.npu_rms_norm(x, weight, eps)[0])


def fused_add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> Iterator[Contender]:
    def in_place() -> None:
        normed, _, total = torch_npu.npu_add_rms_norm(x, residual, weight, eps)
        x.copy_(normed)
        residual.copy_(total)

    yield Contender(_NAME, in_place)


def silu_and_mul(x: torch.Tensor, **_: Any) -> Iterator[Contender]:
    yield Contender(_NAME, partial(torch_npu.npu_swiglu, x, -1))


def paged_attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    cu_seqlens_q: torch.Tensor | None = None,
    **_: Any,
) -> Iterator[Contender]:
    """Decoding alone. Clearing the table's padding is left out of its time."""
    if cu_seqlens_q is not None or key_cache.itemsize != 2 or not key_cache.is_contiguous():
        return
    blocks, block_size, kv_heads, dim = key_cache.shape
    attend = partial(
        torch_npu.npu_fused_infer_attention_score,
        query[:, :, None],
        key_cache.flatten(2),
        value_cache.flatten(2),
        block_table=block_table.clamp(0, blocks - 1).int(),
        actual_seq_lengths_kv=seq_lens.tolist(),
        num_heads=query.shape[1],
        num_key_value_heads=kv_heads,
        scale=dim**-0.5,
        input_layout="BNSD",
        block_size=block_size,
    )
    yield Contender(_NAME, lambda: attend()[0][:, :, 0])


def rotary_embedding(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
) -> Iterator[Contender]:
    rows = (query.flatten(1), key.flatten(1))
    table = cos_sin_cache.to(query.dtype)  # It needs one type. Converting is left out of its time.
    mode = "half" if is_neox else "interleave"

    def in_place() -> None:
        turned = torch_npu.npu_mrope(positions, *rows, table, head_size, rotary_mode=mode)
        for target, result in zip(rows, turned, strict=True):
            target.copy_(result)

    yield Contender(_NAME, in_place)


def reshape_and_cache_flash(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    **_: Any,
) -> Iterator[Contender]:
    if key_cache.itemsize == 2 and key_cache.is_contiguous():
        arguments = (key, value, key_cache, value_cache, slot_mapping)
        yield Contender(
            _NAME, partial(torch_npu.npu_scatter_pa_kv_cache, *arguments, cache_mode="Norm")
        )
