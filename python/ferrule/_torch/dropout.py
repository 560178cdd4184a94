"""softmax_dropout's seeds, and its choice of where to write."""

from typing import Any

import torch
from torch import Tensor

from ferrule._torch import dropout_derivative, in_place
from ferrule._torch.dropout_derivative import drops, or_zero
from ferrule._torch.registry import Operator, held, needs_gradient


def draw_seed(model: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.randint(2**63 - 1, (), device=model.device)
    return model.new_empty((), dtype=torch.int64).random_()  # As a call that is not recorded does.


def _own_bits(model: Tensor, value: Any) -> Any:
    """Return a seed or offset that its owner cannot change before the backward pass reads it."""
    return value.clone() if isinstance(value, Tensor) else held(model, value, torch.int64)


class SoftmaxDropout(Operator):
    def __init__(self, parameters: str) -> None:
        super().__init__("softmax_dropout", parameters)
        self.record = self

    def __call__(self, input: Tensor, p: float, is_training: bool, *rest: Any) -> Any:
        mask, bias, inplace, seed, offset, *_ = rest
        if not drops(p, is_training) or p == 1 or input.numel() == 0:
            seed = offset = None
        else:
            offset = None if isinstance(offset, int) and offset == 0 else _own_bits(input, offset)
            seed = draw_seed(input) if seed is None else _own_bits(input, seed)
        arguments = (input, mask, bias, p, is_training, seed, offset)
        if not torch.compiler.is_compiling():
            if inplace and in_place.autograd_allows(input):
                return in_place.softmax_dropout(*arguments)
            return dropout_derivative.record(*arguments)[0]

        overwrites = inplace and in_place.can_overwrite(input)
        if not overwrites and not needs_gradient(input, mask, bias):
            settings = (p, is_training, mask, bias, False, *or_zero(seed, offset))
            return super().__call__(input, *settings, None, None)
        result, probabilities = dropout_derivative.with_gradient(*arguments)
        if not overwrites:
            return result
        input.copy_(probabilities if drops(p, is_training) else result)
        return result if drops(p, is_training) else input
