"""The softmax family, and sampling from it."""

from typing import Any

from ferrule import _native
from ferrule._operators import Tensor, TensorT, modules, traced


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
        input, dropout_prob, is_training, mask, bias, inplace, seed, offset, None
    )
    return result


def sample(
    logits: TensorT,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    *,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
    out: TensorT | None = None,
) -> TensorT:
    """Draw one token a row from ``softmax(logits / temperature)``, within top-k and then top-p.

    Each setting is a number, or a tensor with one value or one a row. Of equal logits, the lower
    index ranks first. A row with NaN, or with nothing finite, raises IndexError.

    Args:
        logits: ``[..., vocabulary]``; float32, float16 or bfloat16.
        temperature: 0 takes the largest logit.
        top_k: Keep this many tokens. 0 or -1 keeps all.
        top_p: Of those, keep the fewest that have this share of their probability.
        seed: With offset and the row's number, decides the draw. Given one a row, the row's number
            plays no part. None draws a new one, as in `softmax_dropout`.
        offset: Selects one of the seed's independent draws, such as by the step's number.
        out: Where to write.

    Returns:
        ``out``, or a new int64 array of logits' kind, without its last axis.
    """
    compiler = modules.get("torch.compiler")
    operators = traced() if compiler and compiler.is_dynamo_compiling() else _native
    result: TensorT = operators.sample(logits, temperature, top_k, top_p, seed, offset, out)
    return result
