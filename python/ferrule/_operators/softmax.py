"""The softmax family. Autograd needs no call to a `_backward` function: those are for engines."""

from typing import Any

from ferrule import _native
from ferrule._operators import Tensor, TensorT, modules, traced

__all__ = [
    "causal_softmax",
    "causal_softmax_backward",
    "log_softmax",
    "log_softmax_backward",
    "softmax",
    "softmax_backward",
    "softmax_dropout",
    "softmax_dropout_backward",
]


def softmax(x: TensorT, dim: int = -1, *, dtype: Any = None, out: TensorT | None = None) -> TensorT:
    """Normalise along one axis: ``y = exp(x - max(x)) / sum(exp(x - max(x)))``.

    ``-inf`` gives exactly 0. A row that is all ``-inf``, or holds ``+inf`` or NaN, is all NaN.

    Args:
        x: Any shape; float32, float16, bfloat16 or float64.
        dim: The axis. Negative counts from the end.
        dtype: The result's floating type, by default x's. The input is not rounded to it first.
        out: Where to write, of x's shape and the result's type. It may be x.

    Returns:
        ``out``, or a new row-major array of x's kind and shape.
    """
    compiler = modules.get("torch.compiler")
    operators = traced() if compiler and compiler.is_dynamo_compiling() else _native
    result: TensorT = operators.softmax(x, dim, dtype, out)
    return result


def log_softmax(
    x: TensorT, dim: int = -1, *, dtype: Any = None, out: TensorT | None = None
) -> TensorT:
    """Compute ``x - max(x) - log(sum(exp(x - max(x))))``, with the arguments of `softmax`.

    ``-inf`` stays ``-inf``. A row that is all ``-inf``, or holds ``+inf`` or NaN, is all NaN.
    """
    compiler = modules.get("torch.compiler")
    operators = traced() if compiler and compiler.is_dynamo_compiling() else _native
    result: TensorT = operators.log_softmax(x, dim, dtype, out)
    return result


def causal_softmax(x: TensorT, *, out: TensorT | None = None) -> TensorT:
    """Softmax over the keys that each query may see, aligned at the bottom right.

    ``y[..., i, :n] = softmax(x[..., i, :n])`` with ``n = keys - queries + i + 1``. The rest of the
    row is 0, whatever x holds there.

    Args:
        x: ``[..., queries, keys]``; float32, float16, bfloat16 or float64.
        out: Where to write, of x's shape and type. It may be x.

    Returns:
        ``out``, or a new row-major array of x's kind, shape and type.
    """
    compiler = modules.get("torch.compiler")
    operators = traced() if compiler and compiler.is_dynamo_compiling() else _native
    result: TensorT = operators.causal_softmax(x, out)
    return result


def softmax_dropout(
    input: TensorT,
    dropout_prob: float,
    is_training: bool = True,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    inplace: bool = False,
    *,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
) -> TensorT:
    """Compute ``dropout(softmax((input + mask) + bias, -1), dropout_prob)`` in one pass.

    A row that is all ``-inf`` after the sum gives zeros.

    Args:
        input: ``[..., n]``; float32, float16, bfloat16 or float64.
        dropout_prob: The share of elements set to 0, from 0 to 1. The rest are scaled by
            ``1 / (1 - dropout_prob)``.
        is_training: False turns dropout off.
        mask: Added, not selected by: 0 keeps and ``-inf`` hides. Any floating type, and any shape
            that broadcasts to input's, such as ``[B, N, 1, 1, N]`` for ``[B, N, H, N, N]``.
        bias: Added likewise, such as ``[B, 1, H, N, N]``.
        inplace: Overwrite input with the probabilities before dropout, unless it is read-only,
            expanded or a leaf that requires a gradient. With no dropout the result is then input
            itself.
        seed: With offset and an element's index, decides whether it is dropped. A number or an
            int64 tensor of one value. None draws a new one, from PyTorch's generator for its
            tensors and otherwise from the system.
        offset: Selects one of the seed's independent masks. A number or a tensor, like seed.

    Returns:
        An array of input's kind, shape and type.
    """
    compiler = modules.get("torch.compiler")
    operators = traced() if compiler and compiler.is_dynamo_compiling() else _native
    result: TensorT = operators.softmax_dropout(
        input, dropout_prob, is_training, mask, bias, inplace, seed, offset, None, None
    )
    return result


def softmax_backward(
    grad_out: Tensor, probabilities: TensorT, dim: int = -1, *, out: TensorT | None = None
) -> TensorT:
    """Return x's gradient, ``y * (g - sum(y * g, dim))``.

    Args:
        grad_out: g, the gradient of softmax's result, with that result's shape and type.
        probabilities: y, the result itself.
        dim: The axis of the forward call.
        out: Where to write. It overlaps neither input.
    """
    result: TensorT = _native.softmax_backward(grad_out, probabilities, dim, out)
    return result


def log_softmax_backward(
    grad_out: Tensor, log_probabilities: TensorT, dim: int = -1, *, out: TensorT | None = None
) -> TensorT:
    """Return x's gradient, ``g - exp(y) * sum(g, dim)``. The arguments are `softmax_backward`'s."""
    result: TensorT = _native.log_softmax_backward(grad_out, log_probabilities, dim, out)
    return result


def causal_softmax_backward(
    grad_out: Tensor, probabilities: TensorT, *, out: TensorT | None = None
) -> TensorT:
    """Like `softmax_backward` on the last axis. Hidden columns are not read, and get 0."""
    result: TensorT = _native.causal_softmax_backward(grad_out, probabilities, out)
    return result


def softmax_dropout_backward(
    grad_out: Tensor,
    probabilities: TensorT,
    dropout_prob: float,
    is_training: bool = True,
    *,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
    out: TensorT | None = None,
    grad_mask: Tensor | None = None,
    grad_bias: Tensor | None = None,
) -> TensorT:
    """Return the input's gradient, and write those of the mask and bias.

    Args:
        grad_out: The gradient of softmax_dropout's result.
        probabilities: The softmax before dropout, which ``inplace=True`` leaves in the input.
        dropout_prob: As in the forward call, like is_training, seed and offset. The mask is drawn
            again from them, so with dropout a seed is required.
        out: Where to write the input's gradient.
        grad_mask: Receives the mask's gradient, summed over the axes that its shape broadcasts
            along. Any floating type.
        grad_bias: Likewise for the bias.
    """
    result: TensorT = _native.softmax_dropout_backward(
        grad_out, probabilities, dropout_prob, is_training, seed, offset, out, grad_mask, grad_bias
    )
    return result
