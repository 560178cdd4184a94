"""What the binding does to an eager call's arguments, in terms that can be traced."""

import operator
from typing import Any

import torch
from torch import Tensor

from ferrule._errors import UnsupportedError


def refuse_gradient(name: str, why: str, **tensors: Any) -> None:
    for argument, tensor in tensors.items():
        if isinstance(tensor, Tensor) and tensor.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(f"{name}: {argument} requires a gradient, but {why}")


def own_bits(model: Tensor, value: Any) -> Tensor:
    """Return a seed or offset that its owner cannot change before the backward pass reads it."""
    if isinstance(value, Tensor):
        return value.clone()
    if not isinstance(value, int):
        value = operator.index(value.item() if getattr(value, "size", 0) == 1 else value)
    return model.new_full((), value - 2**64 if value >= 2**63 else value, dtype=torch.int64)


def held(model: Tensor, value: Any, dtype: torch.dtype) -> Any:
    """Return a number as a tensor, since a registered operator cannot take either."""
    return model.new_full((), value, dtype=dtype) if isinstance(value, int | float) else value
