"""Liger-Kernel, on the cases that it can do."""

from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
from liger_kernel.ops.geglu import LigerGELUMulFunction
from liger_kernel.ops.layer_norm import LigerLayerNormFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerRopeFunction
from liger_kernel.ops.softmax import LigerSoftmaxFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction

from ferrule._bench.contender import Contender

VERSION = version("liger-kernel")
_NAME = "Liger"


def softmax(x: torch.Tensor, out: torch.Tensor, dim: int = -1) -> Iterator[Contender]:
    if dim in (-1, x.ndim - 1):
        yield Contender(_NAME, partial(LigerSoftmaxFunction.apply, x))


def rotary_embedding(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
) -> Iterator[Contender]:
    if is_neox and query.is_contiguous():  # Otherwise it does not work in place.
        # It takes each token's angles ready gathered, which is left out of its time.
        angles = [half.repeat(1, 1, 2) for half in cos_sin_cache[positions].chunk(2, -1)]
        heads = [tensor[None].transpose(1, 2) for tensor in (query, key)]
        yield Contender(_NAME, partial(LigerRopeFunction.apply, *heads, *angles))


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float, **_: Any) -> Iterator[Contender]:
    yield Contender(_NAME, partial(LigerRMSNormFunction.apply, x, weight, eps))


def layer_norm(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float, **_: Any
) -> Iterator[Contender]:
    yield Contender(_NAME, partial(LigerLayerNormFunction.apply, x, weight, bias, eps))


def fused_add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> Iterator[Contender]:
    """Its results are new tensors. Copying them back is left out of its time."""
    run = partial(LigerFusedAddRMSNormFunction.apply, x, residual, weight, eps)

    def in_place() -> None:
        for target, result in zip((x, residual), run(), strict=True):
            target.copy_(result)

    yield Contender(_NAME, run, store=in_place)


def _gated(function: Any, x: torch.Tensor) -> Contender:
    """It takes two dense halves. Making them is left out of its time."""
    return Contender(_NAME, partial(function.apply, *(h.contiguous() for h in x.chunk(2, -1))))


def silu_and_mul(x: torch.Tensor, out: torch.Tensor) -> Iterator[Contender]:
    yield _gated(LigerSiLUMulFunction, x)


def gelu_and_mul(
    x: torch.Tensor, out: torch.Tensor, approximate: str = "none"
) -> Iterator[Contender]:
    if approximate == "tanh":
        yield _gated(LigerGELUMulFunction, x)
