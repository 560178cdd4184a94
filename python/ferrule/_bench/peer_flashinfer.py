"""FlashInfer, on the cases that it can do."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import flashinfer
import torch

from ferrule._bench.contender import Contender

VERSION = flashinfer.__version__
_NAME = "FlashInfer"


def softmax(x: torch.Tensor, out: torch.Tensor, dim: int = -1) -> Iterator[Contender]:
    if dim in (-1, x.ndim - 1) and x.dtype == torch.float32:  # It computes nothing else.
        rows = x.flatten(0, -2)
        yield Contender(_NAME, lambda: flashinfer.sampling.softmax(rows).view_as(x))


def rotary_embedding(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
) -> Iterator[Contender]:
    if query.itemsize == 2 and cos_sin_cache.dtype == torch.float32:
        arguments = (positions, query.flatten(1), key.flatten(1), head_size, cos_sin_cache, is_neox)
        yield Contender(
            _NAME, partial(flashinfer.apply_rope_with_cos_sin_cache_inplace, *arguments)
        )


def reshape_and_cache_flash(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    **_: Any,
) -> Iterator[Contender]:
    if key_cache.itemsize != 2:
        return
    # One sequence that owns every block in order, so that a position is a slot.
    blocks, block_size = key_cache.shape[:2]
    indices = partial(torch.tensor, dtype=torch.int32, device=key.device)
    place = (indices([0] * len(slot_mapping)), slot_mapping.int(), (key_cache, value_cache))
    pages = (indices(range(blocks)), indices([0, blocks]), indices([block_size]))
    yield Contender(_NAME, partial(flashinfer.append_paged_kv_cache, key, value, *place, *pages))


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float, out: torch.Tensor
) -> Iterator[Contender]:
    yield Contender(_NAME, partial(flashinfer.rmsnorm, x, weight, eps, out))


def layer_norm(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float, **_: Any
) -> Iterator[Contender]:
    if x.dtype == torch.bfloat16:
        yield Contender(_NAME, partial(flashinfer.layernorm, x, weight.float(), bias.float(), eps))


def fused_add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> Iterator[Contender]:
    yield Contender(_NAME, partial(flashinfer.fused_add_rmsnorm, x, residual, weight, eps))


def silu_and_mul(x: torch.Tensor, out: torch.Tensor) -> Iterator[Contender]:
    yield Contender(_NAME, partial(flashinfer.silu_and_mul, x, out))


def gelu_and_mul(
    x: torch.Tensor, out: torch.Tensor, approximate: str = "none"
) -> Iterator[Contender]:
    gate = flashinfer.gelu_tanh_and_mul if approximate == "tanh" else flashinfer.gelu_and_mul
    yield Contender(_NAME, partial(gate, x, out))


def sample(
    logits: torch.Tensor, top_p: float, temperature: float = 1, top_k: int = 0, **_: Any
) -> Iterator[Contender]:
    """With a fixed seed, as it draws one on the host, where a graph would not see it."""
    sampling, seed = flashinfer.sampling, {"seed": 1, "offset": 0}

    def with_top_k() -> Any:
        scaled = logits if temperature == 1 else logits / temperature
        return sampling.top_k_top_p_sampling_from_logits(scaled, top_k, top_p, **seed)

    def without() -> Any:
        shares = sampling.softmax(logits, temperature)
        return sampling.top_p_sampling_from_probs(shares, top_p, **seed)

    yield Contender(_NAME, with_top_k if top_k else without)


@cache
def _workspace(device: torch.device) -> torch.Tensor:
    return torch.zeros(2**28, dtype=torch.uint8, device=device)


def paged_attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    out: torch.Tensor,
    cu_seqlens_q: torch.Tensor | None = None,
    **_: Any,
) -> Iterator[Contender]:
    """Its plan, which an engine makes once for all layers, is left out of its time."""
    block_size, kv_heads, dim = key_cache.shape[1:]
    layout, caches = "NHD", (key_cache, value_cache)
    if not key_cache.is_contiguous():
        layout, caches = "HND", (key_cache.transpose(1, 2), value_cache.transpose(1, 2))
    counts = (seq_lens + block_size - 1) // block_size
    in_use = torch.arange(block_table.shape[1], device=query.device) < counts[:, None]
    starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    pages = [part.int() for part in (starts, block_table[in_use], (seq_lens - 1) % block_size + 1)]
    sizes = (query.shape[1], kv_heads, dim, block_size)
    types = {"q_data_type": query.dtype, "kv_data_type": key_cache.dtype}
    workspace = _workspace(query.device)
    if cu_seqlens_q is None:
        # It advises tensor cores for large groups, and has no other kernel for some.
        grouped = query.shape[1] >= 4 * kv_heads
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, layout, use_tensor_cores=grouped
        )
        wrapper.plan(*pages, *sizes, **types)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, layout)
        wrapper.plan(cu_seqlens_q.int(), *pages, *sizes, causal=True, **types)
    yield Contender(_NAME, partial(wrapper.run, query, caches, out=out))
