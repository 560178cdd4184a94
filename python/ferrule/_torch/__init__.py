"""The way that calls take while autograd records them or torch.compile traces them.

It is imported by the first such call. Other calls go straight to the kernels.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from ferrule._torch import derivatives, in_place, ops
from ferrule._torch.arguments import own_bits, refuse_gradient
from ferrule._torch.inference import *  # noqa: F403

_NO_OUT = "out= cannot be differentiated"


def softmax(x: Tensor, dim: int, dtype: torch.dtype | None, out: Tensor | None) -> Any:
    if out is not None:
        refuse_gradient("softmax", _NO_OUT, x=x, out=out)
        torch.ops.ferrule.softmax_out(x, dim, dtype, out)
        return out
    compiling = torch.compiler.is_compiling()
    return (torch.ops.ferrule.softmax if compiling else derivatives.softmax)(x, dim, dtype)


def causal_softmax(x: Tensor, out: Tensor | None) -> Any:
    if out is not None:
        refuse_gradient("causal_softmax", _NO_OUT, x=x, out=out)
        torch.ops.ferrule.causal_softmax_out(x, out)
        return out
    compiling = torch.compiler.is_compiling()
    return (torch.ops.ferrule.causal_softmax if compiling else derivatives.causal_softmax)(x)


def _norm(name: str, x: Tensor, weight: Any, bias: Any, eps: float, out: Tensor | None) -> Any:
    arguments = (x, weight, bias, eps, name == "layer_norm")
    if out is not None:
        refuse_gradient(name, _NO_OUT, x=x, weight=weight, bias=bias, out=out)
        torch.ops.ferrule.norm_out(*arguments, out)
        return out
    if torch.compiler.is_compiling():
        return torch.ops.ferrule.norm(*arguments)
    if weight is not None and not isinstance(weight, Tensor):  # Autograd can keep only tensors.
        arguments = (x, from_dlpack(weight), *arguments[2:])
    return derivatives.norm(*arguments)


def rms_norm(x: Tensor, weight: Any, eps: float, out: Tensor | None) -> Any:
    return _norm("rms_norm", x, weight, None, eps, out)


def layer_norm(x: Tensor, weight: Any, bias: Any, eps: float, out: Tensor | None) -> Any:
    return _norm("layer_norm", x, weight, bias, eps, out)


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
    dropout_prob: float,
    is_training: bool,
    mask: Tensor | None,
    bias: Tensor | None,
    inplace: bool,
    seed: Any,
    offset: Any,
    _probabilities: None = None,
) -> Any:
    compiling = torch.compiler.is_compiling()
    drops = ops.drops(dropout_prob, is_training)
    if not drops or dropout_prob == 1:
        seed = offset = None
    else:
        offset = None if isinstance(offset, int) and offset == 0 else own_bits(input, offset)
        if seed is not None:
            seed = own_bits(input, seed)
        elif compiling:
            seed = torch.randint(2**63 - 1, (), device=input.device)
        elif input.numel() > 0:  # The same draw as a call that is not recorded makes.
            seed = input.new_empty((), dtype=torch.int64).random_()
    arguments = (input, mask, bias, dropout_prob, is_training, seed, offset)
    if not compiling:
        return (
            in_place.softmax_dropout(*arguments)
            if inplace and in_place.autograd_allows(input)
            else derivatives.softmax_dropout(*arguments)[0]
        )

    result, probabilities = torch.ops.ferrule.softmax_dropout(*arguments)
    if inplace and can_overwrite(input):
        input.copy_(probabilities if drops else result)
        return result if drops else input
    return result
