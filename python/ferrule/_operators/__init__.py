"""The operators' signatures and documentation. All checking and all work is in C++."""

import sys
from typing import Any, Protocol, TypeVar


class Tensor(Protocol):
    """A NumPy array, a PyTorch tensor or any other DLPack producer."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...


TensorT = TypeVar("TensorT", bound=Tensor)


# Each operator asks for itself whether it is being traced: a helper would slow tiny calls.
modules = sys.modules


def traced() -> Any:
    """Return the operators in a form that torch.compile can follow."""
    from ferrule import _torch

    return _torch
