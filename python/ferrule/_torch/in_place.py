"""softmax_dropout(inplace=True) under eager autograd.

One kernel overwrites the input and makes the result. But a function that overwrites a view may
return nothing else, so the two get a node each, and both lead back to the input as it was.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ferrule import _native
from ferrule._torch.derivatives import Gradients
from ferrule._torch.dropout_derivative import drops, gradients, or_zero, save
from ferrule._torch.registry import library


class _BeforeOverwriting(torch.autograd.Function):
    """Stands for the input's present place in the graph, and holds no memory."""

    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        return input.new_empty_strided(input.shape, (0,) * input.ndim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Probabilities(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, mask: Any, bias: Any, kernel: Callable[[], None]
    ) -> Tensor:
        kernel()
        ctx.mark_dirty(input)
        save(ctx, input, (mask, bias))
        return input

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return (*gradients(ctx, grad, 0.0), None)


class _Dropped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _input: Any, mask: Any, bias: Any, done: tuple[Any, ...]) -> Any:
        result, probabilities, *dropout = done
        save(ctx, probabilities, (mask, bias), *dropout)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return (*gradients(ctx, grad, ctx.dropout_prob), None)


def autograd_allows(input: Tensor) -> bool:
    """It forbids overwriting some views, such as those that chunk and unbind return."""
    internals: Any = torch._C._autograd
    return (
        not input._is_view()
        or internals._get_creation_meta(input) == internals.CreationMeta.DEFAULT
    )


# The same question for torch.compile, which can trace only an answer that is a tensor's size.
library.define("one_if_writable(Tensor input) -> Tensor")
library.impl(
    "one_if_writable",
    lambda input: input.new_empty(int(autograd_allows(input))),
    "CompositeImplicitAutograd",
)


def can_overwrite(input: Tensor) -> bool:
    """What the binding decides for an eager call, in terms that can be traced."""
    if any(n > 1 and stride == 0 for n, stride in zip(input.shape, input.stride(), strict=True)):
        return False
    if not input.requires_grad:
        return True
    base = input if input._base is None else input._base
    return not base.is_leaf and bool(torch.ops.ferrule.one_if_writable(input).numel())


def softmax_dropout(
    input: Tensor,
    mask: Any,
    bias: Any,
    dropout_prob: float,
    is_training: bool,
    seed: Tensor | None,
    offset: Tensor | None,
) -> Any:
    results = []

    def kernel() -> None:
        settings = (dropout_prob, is_training, mask, bias, True, *or_zero(seed, offset))
        results.append(_native.softmax_dropout(input, *settings, None, None))

    if not drops(dropout_prob, is_training):
        return _Probabilities.apply(input, mask, bias, kernel)
    before = _BeforeOverwriting.apply(input) if input.requires_grad else None
    _Probabilities.apply(input, mask, bias, kernel)
    done = (results.pop(), input.detach(), dropout_prob, seed, offset)
    return _Dropped.apply(before, mask, bias, done)
