"""Results for arrays that are neither NumPy's nor PyTorch's."""

import sys
from collections.abc import Callable
from typing import Any


def find_from_dlpack(array: Any) -> Callable[[Any], Any] | None:
    """Return the function with which the array's own library imports DLPack, if it has one."""
    if hasattr(array, "__array_namespace__"):
        library = array.__array_namespace__()
    else:
        library = sys.modules.get(type(array).__module__.partition(".")[0])
    return getattr(library, "from_dlpack", None)
