"""PyTorch's formulas under torch.compile, specialised to each case."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import torch

from ferrule._bench import peer_torch
from ferrule._bench.contender import Contender
from ferrule._bench.peer_torch import as_tensor, as_tensors
from ferrule._specs.arena import Array

VERSION = peer_torch.VERSION
_NAME = "torch.compile"


@lru_cache(1)
def _compile_afresh(function: Callable[..., Any], _case: str) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def _compiled(function: Callable[..., Any], **arguments: Any) -> Callable[[], Any]:
    """Bind the arguments. Several copies of one case's data share a compilation."""
    tensors = as_tensors(arguments)
    case = [(v.shape, v.stride(), v.dtype) if torch.is_tensor(v) else v for v in tensors.values()]
    return partial(_compile_afresh(function, str(case)), **tensors)


def _causal_softmax(x: torch.Tensor, hidden: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(peer_torch.plain_causal_softmax(x, hidden))


def _rotary_embedding(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
) -> None:
    """Without the eager form's in-place steps, which the compiler handles worse."""
    cos, sin = cos_sin_cache[positions].unsqueeze(-2).chunk(2, -1)
    for heads in (query, key):
        turning = heads[..., : cos_sin_cache.shape[1]]
        a, b = peer_torch.split_pairs(turning, is_neox)
        halves = (a * cos - b * sin, b * cos + a * sin)
        turning.copy_(torch.cat(halves, -1) if is_neox else torch.stack(halves, -1).flatten(-2))


def softmax(x: Array | torch.Tensor, out: Any, dim: int = -1) -> Iterator[Contender]:
    # On the CPU its new result costs page faults that no other contender pays.
    if as_tensor(x).is_cuda:
        yield Contender(_NAME, _compiled(peer_torch.plain_softmax, x=x, dim=dim))


def causal_softmax(x: Array, out: Array) -> Iterator[Contender]:
    hidden = peer_torch.hidden_keys(as_tensor(x))
    yield Contender(_NAME, _compiled(_causal_softmax, x=x, hidden=hidden, out=out))


def softmax_dropout(**arguments: Any) -> Iterator[Contender]:
    yield peer_torch.returning(_NAME, _compiled(peer_torch.plain_softmax_dropout, **arguments))


def _norm_into(out: torch.Tensor, **arguments: Any) -> None:
    out.copy_(peer_torch.plain_norm(**arguments))


def rms_norm(**arguments: Any) -> Iterator[Contender]:
    yield Contender(_NAME, _compiled(_norm_into, **arguments))


layer_norm = rms_norm


def fused_add_rms_norm(**arguments: Any) -> Iterator[Contender]:
    yield Contender(_NAME, _compiled(peer_torch.plain_add_norm, **arguments))


def _gelu(x: torch.Tensor, out: torch.Tensor, approximate: str = "none") -> None:
    out.copy_(torch.nn.functional.gelu(x, approximate=approximate))


def _gelu_and_mul(x: torch.Tensor, out: torch.Tensor, approximate: str = "none") -> None:
    gate, up = x.chunk(2, -1)
    out.copy_(torch.nn.functional.gelu(gate, approximate=approximate) * up)


def _silu_and_mul(x: torch.Tensor, out: torch.Tensor) -> None:
    gate, up = x.chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate) * up)


def gelu(**arguments: Any) -> Iterator[Contender]:
    yield Contender(_NAME, _compiled(_gelu, **arguments))


def gelu_and_mul(**arguments: Any) -> Iterator[Contender]:
    yield Contender(_NAME, _compiled(_gelu_and_mul, **arguments))


def silu_and_mul(**arguments: Any) -> Iterator[Contender]:
    yield Contender(_NAME, _compiled(_silu_and_mul, **arguments))


def rotary_embedding(**arguments: Any) -> Iterator[Contender]:
    yield Contender(_NAME, _compiled(_rotary_embedding, **arguments))
