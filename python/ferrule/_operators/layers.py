"""The activations, linear and sample."""

from typing import Literal

from ferrule import _native
from ferrule._operators import Tensor, TensorT, modules, traced

__all__ = ["gelu", "gelu_and_mul", "linear", "sample", "silu_and_mul"]


def silu_and_mul(x: TensorT, *, out: TensorT | None = None) -> TensorT:
    """Compute ``a * sigmoid(a) * b``, where a and b are the halves of x's last axis.

    Args:
        x: ``[..., 2 * width]``; float32, float16 or bfloat16.
        out: Where to write: ``[..., width]``, of x's type.
    """
    compiler = modules.get("torch.compiler")
    operators = traced() if compiler and compiler.is_dynamo_compiling() else _native
    result: TensorT = operators.silu_and_mul(x, out)
    return result


def gelu_and_mul(
    x: TensorT, approximate: Literal["none", "tanh"] = "none", *, out: TensorT | None = None
) -> TensorT:
    """Compute ``gelu(a, approximate) * b``, with the shapes of `silu_and_mul`."""
    compiler = modules.get("torch.compiler")
    operators = traced() if compiler and compiler.is_dynamo_compiling() else _native
    result: TensorT = operators.gelu_and_mul(x, approximate, out)
    return result


def gelu(
    x: TensorT, approximate: Literal["none", "tanh"] = "none", *, out: TensorT | None = None
) -> TensorT:
    """Compute ``x * (1 + erf(x / sqrt(2))) / 2``.

    Args:
        x: Any shape; float32, float16 or bfloat16.
        approximate: "tanh" has ``tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))`` for the erf.
        out: Where to write, of x's shape and type. It may be x.
    """
    compiler = modules.get("torch.compiler")
    operators = traced() if compiler and compiler.is_dynamo_compiling() else _native
    result: TensorT = operators.gelu(x, approximate, out)
    return result


def linear(
    x: TensorT, weight: Tensor, bias: Tensor | None = None, *, out: TensorT | None = None
) -> TensorT:
    """Compute ``x @ weight.T + bias``, summing in float32.

    Args:
        x: ``[..., in_features]``; float32, float16 or bfloat16.
        weight: ``[out_features, in_features]``, of x's type. It needs no preparation.
        bias: ``[out_features]``, of any floating type.
        out: Where to write: ``[..., out_features]``, of x's type.
    """
    compiler = modules.get("torch.compiler")
    operators = traced() if compiler and compiler.is_dynamo_compiling() else _native
    result: TensorT = operators.linear(x, weight, bias, out)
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
