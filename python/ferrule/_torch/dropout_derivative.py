"""softmax_dropout's derivative. Its probabilities are a second result, with a gradient too."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ferrule import _native
from ferrule._torch.derivatives import Gradients, backward_kernel, differentiate
from ferrule._torch.registry import like_first


def drops(dropout_prob: float, is_training: bool) -> bool:
    return is_training and dropout_prob > 0


def or_zero(*tensors: Tensor | None) -> list[Tensor | int]:
    return [0 if tensor is None else tensor for tensor in tensors]


def save(
    ctx: Any,
    probabilities: Tensor,
    addends: Sequence[Any],
    dropout_prob: float = 0,
    seed: Tensor | None = None,
    offset: Tensor | None = None,
) -> None:
    """For a function whose first three inputs are the input, mask and bias."""
    ctx.addends = [(a.shape, a.dtype) if isinstance(a, Tensor) else None for a in addends]
    ctx.dropout_prob = dropout_prob
    ctx.save_for_backward(probabilities, seed, offset)


def gradients(ctx: Any, grad_out: Tensor, dropout_prob: float) -> Gradients:
    """Return those of the input, mask and bias."""
    kernel, _ = backward_kernel("softmax_dropout", grad_out)
    probabilities, *bits = ctx.saved_tensors
    wanted = ctx.needs_input_grad[:3]
    # An addend that is not broadcast has the input's own gradient.
    like_input = (probabilities.shape, probabilities.dtype)
    sums = [
        probabilities.new_empty(addend[0], dtype=addend[1])
        if wants and addend != like_input
        else None
        for wants, addend in zip(wanted[1:], ctx.addends, strict=True)
    ]
    out = None if sum(wanted) > sum(own is not None for own in sums) else False
    of_input = kernel(grad_out, probabilities, dropout_prob, True, *or_zero(*bits), out, *sums)
    return tuple(
        (of_input if own is None else own) if wants else None
        for own, wants in zip([None, *sums], wanted, strict=True)
    )


def _run(input: Tensor, mask: Any, bias: Any, p: float, training: bool, *bits: Any) -> Any:
    """With no dropout the probabilities are the result, and the second tensor is empty."""
    separate = _native.empty_like(input) if drops(p, training) else None
    settings = (p, training, mask, bias, False, *or_zero(*bits))
    result = _native.softmax_dropout(input, *settings, separate, None)
    return result, input.new_empty(0) if separate is None else separate


def _fake(input: Tensor, _mask: Any, _bias: Any, p: float, training: bool, *_: Any) -> Any:
    return like_first(input), like_first(input) if drops(p, training) else input.new_empty(0)


def _save_both(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    _, mask, bias, dropout_prob, is_training, seed, offset = inputs
    ctx.set_materialize_grads(False)
    if drops(dropout_prob, is_training):
        save(ctx, output[1], (mask, bias), dropout_prob, seed, offset)
    else:
        ctx.mark_non_differentiable(output[1])
        save(ctx, output[0], (mask, bias))


def _backward(ctx: Any, grad_out: Tensor | None, grad_probabilities: Tensor | None) -> Gradients:
    total: Gradients = (None,) * 3
    for grad, dropout_prob in [(grad_out, ctx.dropout_prob), (grad_probabilities, 0.0)]:
        if grad is not None:
            part = gradients(ctx, grad, dropout_prob)
            total = tuple(
                b if a is None or b is None else a + b for a, b in zip(total, part, strict=True)
            )
    return (*total, None, None, None, None)


with_gradient, record = differentiate(
    "softmax_dropout",
    "(Tensor input, Tensor? mask, Tensor? bias, float dropout_prob, bool is_training, "
    "Tensor? seed, Tensor? offset) -> (Tensor, Tensor)",
    _run,
    _fake,
    _save_both,
    _backward,
)
