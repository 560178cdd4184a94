"""Plain PyTorch forms of the operators, for A/B tests on any device. Importing it needs PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from ferrule._torch.in_place import can_overwrite


def softmax_dropout(
    input: Tensor,
    dropout_prob: float,
    is_training: bool = True,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    inplace: bool = False,
) -> Tensor:
    """Return ``F.dropout(F.softmax((input + mask) + bias, -1))``, with PyTorch's own dropout mask.

    As in `ferrule.softmax_dropout`, each sum is rounded to float32 (float64 for float64), a row
    that is all ``-inf`` gives zeros, and ``inplace`` leaves the probabilities in input.
    """
    if not 0 <= dropout_prob <= 1:
        raise ValueError(f"softmax_dropout: dropout_prob is {dropout_prob}, expected 0 to 1")
    addends = {k: v for k, v in {"mask": mask, "bias": bias}.items() if v is not None}
    precision = torch.promote_types(input.dtype, torch.float32) if addends else input.dtype
    scores = input.to(precision, copy=True)
    for name, addend in addends.items():
        if not addend.is_floating_point():
            raise TypeError(
                f"softmax_dropout: {name} has type {addend.dtype}, expected values to add"
            )
        scores += addend.to(precision)
    hidden = scores.isneginf().all(-1, keepdim=True)
    # Filled before the softmax too, or its gradient would be NaN.
    probabilities = functional.softmax(scores.masked_fill_(hidden, 0), -1).to(input.dtype)
    probabilities = torch.where(hidden, 0, probabilities)
    if inplace and can_overwrite(input):
        probabilities = input.copy_(probabilities)
    return functional.dropout(probabilities, dropout_prob, is_training)
