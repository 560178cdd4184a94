"""Fast, exact operators for transformer inference and training.

Every operator takes NumPy arrays, PyTorch tensors or other DLPack arrays, with any strides and
without copying them. Bad input raises ValueError, TypeError or IndexError before anything is
written.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from ferrule import _native
from ferrule._errors import UnsupportedError as UnsupportedError
from ferrule._operators.attention import *  # noqa: F403
from ferrule._operators.layers import *  # noqa: F403
from ferrule._operators.norms import *  # noqa: F403
from ferrule._operators.softmax import *  # noqa: F403
from ferrule._runtime import *  # noqa: F403


def __getattr__(name: str) -> ModuleType:
    """Import on first use the modules that `import ferrule` leaves out."""
    if name not in ("nn", "reference", "transformers", "unicore"):
        raise AttributeError(f"module 'ferrule' has no attribute '{name}'")
    return importlib.import_module(f"ferrule.{name}")


__version__ = _native.version()

if not TYPE_CHECKING:  # A type checker follows the imports.
    __all__ = [
        name for name in dir() if getattr(globals()[name], "__module__", "").startswith("ferrule._")
    ]
