"""Registers functions of `_native` with PyTorch, and stands in for them in traced code."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ferrule import _native
from ferrule._errors import UnsupportedError

library = torch.library.Library("ferrule", "FRAGMENT")
OPERATORS: dict[str, "Operator"] = {}

# A registered operator cannot take a number or a tensor, so these numbers become tensors.
_HELD_AS = {
    "k_scale": torch.float32,
    "v_scale": torch.float32,
    "temperature": torch.float64,
    "top_p": torch.float64,
    "top_k": torch.int64,
    "seed": torch.int64,
    "offset": torch.int64,
}


def register(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    # Not torch.library.custom_op, whose wrappers cost a compiled call several microseconds.
    library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ferrule::{name}", fake, lib=library)
    return getattr(torch.ops.ferrule, name).default


def like_first(model: Tensor, *_: Any) -> Tensor:
    return model.new_empty(model.shape)


def needs_gradient(*arguments: Any) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(argument, Tensor) and argument.requires_grad for argument in arguments
    )


def held(model: Tensor, value: Any, dtype: torch.dtype) -> Any:
    """Return a number as a tensor on the model's device."""
    if value is None or isinstance(value, Tensor):
        return value
    if dtype == torch.int64:
        if not isinstance(value, int):
            value = operator.index(value.item() if getattr(value, "size", 0) == 1 else value)
        value = value - 2**64 if value >= 2**63 else value
    elif model.device.type == "npu":
        dtype = torch.float32
    return model.new_full((), value, dtype=dtype)


class Operator:
    """Is called as the function of this name in `_native` is. `parameters` is in PyTorch's terms.

    What is registered only writes. If `out` is not given, `blank` makes it from the arguments.
    """

    def __init__(self, name: str, parameters: str, blank: Callable[..., Tensor] = like_first):
        self.name, self.parameters, self.blank = name, parameters, blank
        self._names = [words.split()[1] for words in parameters.split(", ")]
        kernel = getattr(_native, name)

        def run(*arguments: Any) -> None:
            kernel(*arguments)

        self._writing = register(name, f"({parameters}) -> ()", run, lambda *_: None)
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        # With a derivative: the forms that autograd follows, in traced code and in eager code.
        self.with_gradient: Callable[..., Any] | None = None
        self.record: Callable[..., Any] | None = None
        OPERATORS[name] = self

    def __call__(self, *arguments: Any) -> Any:
        given = dict(zip(self._names, arguments, strict=True))
        for name, value in given.items():
            if not needs_gradient(value):
                continue
            if self.with_gradient is not None and given["out"] is None:
                return self.with_gradient(*arguments[:-1])
            raise UnsupportedError(
                f"{self.name}: {name} requires a gradient, which this call cannot give"
            )
        for name in self._names:
            if name in _HELD_AS:
                given[name] = held(arguments[0], given[name], _HELD_AS[name])
        if "out" in given and (given["out"] is None or given["out"] is False):
            given["out"] = self.blank(*arguments)
        self._writing(*given.values())
        return given.get("out")
