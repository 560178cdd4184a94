"""The operators as PyTorch registers them, for torch.compile: `torch.ops.ferrule`."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from ferrule import _native

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Operator(Generic[_P, _R]):
    """A function, and its registration under the same name. Calling it takes the cheaper way."""

    def __init__(self, function: Callable[_P, _R], mutates: Sequence[str] = ()) -> None:
        self.function = function
        name = f"ferrule::{function.__name__}"
        self.registered = torch.library.custom_op(name, function, mutates_args=mutates)

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        plain = type(args[0]) is Tensor and not torch.compiler.is_compiling()
        result: _R = (self.function if plain else self.registered)(*args, **kwargs)
        return result


def _mutating(*names: str) -> Callable[[Callable[_P, None]], Operator[_P, None]]:
    return lambda function: Operator(function, names)


def drops(dropout_prob: float, is_training: bool) -> bool:
    return is_training and dropout_prob > 0


@Operator
def softmax(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    return _native.softmax(x, dim, dtype, None)


@Operator
def causal_softmax(x: Tensor) -> Tensor:
    return _native.causal_softmax(x, None)


@Operator
def softmax_dropout(
    input: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    dropout_prob: float,
    is_training: bool,
    seed: Tensor | None,
    offset: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the result, and the probabilities. With no dropout the second is empty."""
    separate = drops(dropout_prob, is_training)
    probabilities = _native.empty_like(input) if separate else input.new_empty(0)
    settings = (dropout_prob, is_training, mask, bias, False, *bits_or_zero(seed, offset))
    return _native.softmax_dropout(
        input, *settings, probabilities if separate else None
    ), probabilities


def bits_or_zero(*tensors: Tensor | None) -> list[Tensor | int]:
    return [0 if tensor is None else tensor for tensor in tensors]


@Operator
def softmax_backward(grad_out: Tensor, probabilities: Tensor, dim: int) -> Tensor:
    return _native.softmax_backward(grad_out, probabilities, dim, None)


@Operator
def causal_softmax_backward(grad_out: Tensor, probabilities: Tensor) -> Tensor:
    return _native.causal_softmax_backward(grad_out, probabilities, None)


@Operator
def softmax_dropout_backward(
    grad_out: Tensor,
    probabilities: Tensor,
    dropout_prob: float,
    seed: Tensor | None,
    offset: Tensor | None,
    wants_input: bool,
    mask_shape: Sequence[int] | None,
    mask_dtype: torch.dtype | None,
    bias_shape: Sequence[int] | None,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the input, mask and bias. One that is not wanted is empty."""
    grad_input, grad_mask, grad_bias = gradients = _blank_gradients(
        probabilities,
        wants_input,
        mask_shape,
        mask_dtype,
        bias_shape,
        bias_dtype,
        _native.empty_like,
    )
    _native.softmax_dropout_backward(
        grad_out,
        probabilities,
        dropout_prob,
        True,
        *bits_or_zero(seed, offset),
        grad_input if wants_input else False,
        None if mask_dtype is None else grad_mask,
        None if bias_dtype is None else grad_bias,
    )
    return gradients


def _blank_gradients(
    model: Tensor,
    wants_input: bool,
    mask_shape: Sequence[int] | None,
    mask_dtype: torch.dtype | None,
    bias_shape: Sequence[int] | None,
    bias_dtype: torch.dtype | None,
    empty_like: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    def blank(shape: Sequence[int] | None, dtype: torch.dtype | None) -> Tensor:
        return model.new_empty(0) if dtype is None else model.new_empty(shape or (), dtype=dtype)

    grad_input = empty_like(model) if wants_input else model.new_empty(0)
    return grad_input, blank(mask_shape, mask_dtype), blank(bias_shape, bias_dtype)


@Operator
def norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centres: bool
) -> Tensor:
    """layer_norm if it centres, and otherwise rms_norm."""
    return _norm(x, weight, bias, eps, centres, None)


def _norm(
    x: Tensor, weight: Any, bias: Any, eps: float, centres: bool, out: Tensor | None
) -> Tensor:
    return (
        _native.layer_norm(x, weight, bias, eps, out)
        if centres
        else _native.rms_norm(x, weight, eps, out)
    )


@Operator
def norm_backward(
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    centres: bool,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x, the weight and the bias. One with no type is left empty."""
    width = x.shape[-1:]
    out, grad_weight, grad_bias = gradients = _blank_gradients(
        x, True, width, weight_dtype, width, bias_dtype, _native.empty_like
    )
    arguments = (grad_out, x, weight, eps, out, None if weight_dtype is None else grad_weight)
    if centres:
        _native.layer_norm_backward(*arguments, None if bias_dtype is None else grad_bias)
    else:
        _native.rms_norm_backward(*arguments)
    return gradients


@_mutating("out")
def norm_out(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centres: bool, out: Tensor
) -> None:
    _norm(x, weight, bias, eps, centres, out)


@_mutating("out")
def softmax_out(x: Tensor, dim: int, dtype: torch.dtype | None, out: Tensor) -> None:
    _native.softmax(x, dim, dtype, out)


@_mutating("out")
def causal_softmax_out(x: Tensor, out: Tensor) -> None:
    _native.causal_softmax(x, out)


def _like(model: Tensor, *_: Any) -> Tensor:
    return model.new_empty(model.shape)


norm.registered.register_fake(_like)
causal_softmax.registered.register_fake(_like)
softmax_backward.registered.register_fake(_like)
causal_softmax_backward.registered.register_fake(_like)


@softmax.registered.register_fake
def _(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


@softmax_dropout.registered.register_fake
def _(
    input: Tensor, _mask: Any, _bias: Any, p: float, training: bool, *_: Any
) -> tuple[Tensor, Tensor]:
    return _like(input), _like(input) if drops(p, training) else input.new_empty(0)


@softmax_dropout_backward.registered.register_fake
def _(
    grad_out: Tensor, probabilities: Tensor, _p: float, _seed: Any, _offset: Any, *wanted: Any
) -> Any:
    return _blank_gradients(probabilities, *wanted, _like)  # type: ignore[call-arg]


@norm_backward.registered.register_fake
def _(grad_out: Tensor, x: Tensor, _weight: Any, _eps: float, _centres: bool, *dtypes: Any) -> Any:
    return _blank_gradients(x, True, x.shape[-1:], dtypes[0], x.shape[-1:], dtypes[1], _like)
