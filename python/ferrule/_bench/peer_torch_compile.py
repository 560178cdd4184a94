"""PyTorch's formulas under torch.compile, specialised to each case."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ferrule._bench import peer_torch
from ferrule._bench.contender import Contender
from ferrule._bench.peer_torch import as_tensor, as_tensors
from ferrule._specs.arena import Array

VERSION = peer_torch.VERSION
_NAME = "torch.compile"


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def _causal_softmax(x: torch.Tensor, hidden: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(x.masked_fill(hidden, -torch.inf).softmax(-1))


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


def causal_softmax(x: Array, out: Array) -> Iterator[Contender]:
    arguments = (as_tensor(x), peer_torch.hidden_keys(x), as_tensor(out))
    yield Contender(_NAME, partial(_compile(_causal_softmax), *arguments))


def softmax_dropout(**arguments: Any) -> Iterator[Contender]:
    compiled = _compile(peer_torch.plain_softmax_dropout)
    yield peer_torch.returning(_NAME, partial(compiled, **as_tensors(arguments)))


def rotary_embedding(**arguments: Any) -> Iterator[Contender]:
    yield Contender(_NAME, partial(_compile(_rotary_embedding), **as_tensors(arguments)))
