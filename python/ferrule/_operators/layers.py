"""The norms, the activations and linear."""

from typing import Literal

from ferrule import _native
from ferrule._operators import Tensor, TensorT, modules, traced


def rms_norm(
    x: TensorT, weight: Tensor | None = None, eps: float = 1e-6, *, out: TensorT | None = None
) -> TensorT:
    """Compute ``x / sqrt(mean(x * x, -1) + eps) * weight``.

    Args:
        x: ``[..., width]``; float32, float16 or bfloat16.
        weight: ``[width]``, of any floating type. By default 1.
        eps: 0 or more.
        out: Where to write, of x's shape and type. It may be x.
    """
    compiler = modules.get("torch.compiler")
    operators = traced() if compiler and compiler.is_dynamo_compiling() else _native
    result: TensorT = operators.rms_norm(x, weight, eps, out)
    return result


def layer_norm(
    x: TensorT,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out: TensorT | None = None,
) -> TensorT:
    """Compute ``(x - mean(x, -1)) / sqrt(var(x, -1) + eps) * weight + bias``.

    The variance is the biased one. The arguments are `rms_norm`'s, and bias is like weight.
    """
    compiler = modules.get("torch.compiler")
    operators = traced() if compiler and compiler.is_dynamo_compiling() else _native
    result: TensorT = operators.layer_norm(x, weight, bias, eps, out)
    return result


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> None:
    """In place and in one pass: ``residual += x``, and then ``x = rms_norm(residual)``.

    residual has x's shape and type. The other arguments are `rms_norm`'s.
    """
    compiler = modules.get("torch.compiler")
    operators = traced() if compiler and compiler.is_dynamo_compiling() else _native
    operators.fused_add_rms_norm(x, residual, weight, eps)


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
