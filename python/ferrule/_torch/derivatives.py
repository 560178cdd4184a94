"""Derivatives, each written once for traced code and for eager calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from ferrule import _native
from ferrule._errors import UnsupportedError
from ferrule._torch.registry import OPERATORS, Operator, library, like_first, register

Gradients = tuple[Tensor | None, ...]
Function = Callable[..., Any]


def differentiate(
    name: str, schema: str, run: Function, fake: Function, save: Function, backward: Function
) -> tuple[Function, Function]:
    """Return the registered operator, and a way to the same that skips PyTorch's dispatcher."""
    registered = register(f"{name}_with_gradient", schema, run, fake)
    torch.library.register_autograd(registered, backward, setup_context=save, lib=library)

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = run(*inputs)
        save(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    title = "Ferrule" + name.title().replace("_", "")
    function: Any = type(title, (torch.autograd.Function,), methods)
    # Function's own `apply` only adds checks for torch.func, whose tensors the binding refuses.
    return registered, super(torch.autograd.Function, function).apply


def backward_kernel(name: str, grad_out: Tensor) -> tuple[Function, Function]:
    """Return an operator's backward kernel, and an `empty_like` to go with it."""
    # At once: an error left in the graph would be missed when the incoming gradient is a constant.
    if torch.is_grad_enabled():
        raise UnsupportedError(
            f"{name}: create_graph=True needs a second derivative, and it has none"
        )
    if type(grad_out) is Tensor and not torch.compiler.is_compiling():
        return getattr(_native, f"{name}_backward"), _native.empty_like
    return OPERATORS[f"{name}_backward"], like_first


def _with_derivative(operator: Operator, save: Function, backward: Function) -> Operator:
    kernel = getattr(_native, operator.name)
    inputs = operator.parameters.rpartition(", ")[0]
    operator.with_gradient, operator.record = differentiate(
        operator.name,
        f"({inputs}) -> Tensor",
        lambda *given: kernel(*given, None),
        operator.blank,
        save,
        backward,
    )
    return operator


def from_result(operator: Operator) -> Operator:
    """For one whose backward kernel takes the gradient, the result and any axis."""

    def save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.settings = inputs[1:]
        ctx.save_for_backward(output)

    def backward(ctx: Any, grad_out: Tensor) -> Gradients:
        kernel, _ = backward_kernel(operator.name, grad_out)
        gradient = kernel(grad_out, *ctx.saved_tensors, *ctx.settings[:1], None)
        return gradient, *[None] * len(ctx.settings)

    return _with_derivative(operator, save, backward)


def of_norm(operator: Operator) -> Operator:
    """For one that takes x, a weight, perhaps a bias, and eps."""

    def save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        *arrays, ctx.eps = inputs
        ctx.save_for_backward(
            *[a if a is None or isinstance(a, Tensor) else from_dlpack(a) for a in arrays]
        )

    def backward(ctx: Any, grad_out: Tensor) -> Gradients:
        kernel, empty_like = backward_kernel(operator.name, grad_out)
        x, *parameters = ctx.saved_tensors
        wanted = zip(parameters, ctx.needs_input_grad[1:], strict=False)
        gradients = [empty_like(parameter) if wants else None for parameter, wants in wanted]
        return kernel(grad_out, x, parameters[0], ctx.eps, None, *gradients), *gradients, None

    return _with_derivative(operator, save, backward)
