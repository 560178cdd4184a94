"""What DLPack cannot do for arrays that are neither NumPy's nor PyTorch's."""

import sys
from collections.abc import Callable
from typing import Any


def _library(array: Any) -> Any:
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    return sys.modules.get(type(array).__module__.partition(".")[0])


def find_from_dlpack(array: Any) -> Callable[[Any], Any] | None:
    """Return the function with which the array's own library imports DLPack, if it has one."""
    return getattr(_library(array), "from_dlpack", None)


def find_stream(array: Any) -> int | None:
    """Return the stream that a GPU array's library works on, if it says."""
    stream: int | None = getattr(array, "__cuda_array_interface__", {}).get("stream")
    return stream


def is_read_only(array: Any) -> bool:
    """Return whether a GPU array says so, for a DLPack from before 1.0 that cannot."""
    return bool(getattr(array, "__cuda_array_interface__", {}).get("data", (0, False))[1])


def allocate_on_gpu(model: Any, shape: tuple[int, ...], other_type: str) -> Any:
    """Return a row-major array from the model's library, or None if it cannot make one."""
    library = _library(model)
    dtype = getattr(library, other_type, other_type) if other_type else model.dtype
    return library.empty(shape, dtype=dtype) if hasattr(library, "empty") else None
