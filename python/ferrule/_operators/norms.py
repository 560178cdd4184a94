"""The norms and their gradients."""

from ferrule import _native
from ferrule._operators import Tensor, TensorT, modules, traced

__all__ = [
    "fused_add_rms_norm",
    "layer_norm",
    "layer_norm_backward",
    "rms_norm",
    "rms_norm_backward",
]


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


def rms_norm_backward(
    grad_out: Tensor,
    x: TensorT,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    out: TensorT | None = None,
    grad_weight: Tensor | None = None,
) -> TensorT:
    """Return x's gradient, and write the weight's to grad_weight, of any floating type.

    x, weight and eps are the forward call's. Nothing else needs to be kept from it.
    """
    result: TensorT = _native.rms_norm_backward(grad_out, x, weight, eps, out, grad_weight)
    return result


def layer_norm_backward(
    grad_out: Tensor,
    x: TensorT,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out: TensorT | None = None,
    grad_weight: Tensor | None = None,
    grad_bias: Tensor | None = None,
) -> TensorT:
    """Like `rms_norm_backward`, and also writes the bias's gradient."""
    result: TensorT = _native.layer_norm_backward(
        grad_out, x, weight, eps, out, grad_weight, grad_bias
    )
    return result
