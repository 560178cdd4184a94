"""Fast, exact operators for transformer inference and training.

Every operator takes NumPy arrays, PyTorch tensors or other DLPack arrays, with any strides and
without copying them. Bad input raises ValueError, TypeError or IndexError before anything is
written.
"""

import importlib
from types import ModuleType

from ferrule import _native
from ferrule._errors import UnsupportedError
from ferrule._gradients import (
    causal_softmax_backward,
    layer_norm_backward,
    rms_norm_backward,
    softmax_backward,
    softmax_dropout_backward,
)
from ferrule._operators.attention import (
    paged_attention,
    reshape_and_cache_flash,
    rope_and_cache,
    rotary_embedding,
)
from ferrule._operators.layers import (
    fused_add_rms_norm,
    gelu,
    gelu_and_mul,
    layer_norm,
    linear,
    rms_norm,
    silu_and_mul,
)
from ferrule._operators.softmax import causal_softmax, sample, softmax, softmax_dropout
from ferrule._runtime import (
    backends,
    cpu_target,
    cpu_targets,
    num_threads,
    set_cpu_target,
    set_num_threads,
    synchronize,
)


def __getattr__(name: str) -> ModuleType:
    """Import on first use the modules that `import ferrule` leaves out."""
    if name not in ("nn", "reference", "transformers", "unicore"):
        raise AttributeError(f"module 'ferrule' has no attribute '{name}'")
    return importlib.import_module(f"ferrule.{name}")


__version__ = _native.version()

__all__ = [
    "UnsupportedError",
    "backends",
    "causal_softmax",
    "causal_softmax_backward",
    "cpu_target",
    "cpu_targets",
    "fused_add_rms_norm",
    "gelu",
    "gelu_and_mul",
    "layer_norm",
    "layer_norm_backward",
    "linear",
    "num_threads",
    "paged_attention",
    "reshape_and_cache_flash",
    "rms_norm",
    "rms_norm_backward",
    "rope_and_cache",
    "rotary_embedding",
    "sample",
    "set_cpu_target",
    "set_num_threads",
    "silu_and_mul",
    "softmax",
    "softmax_backward",
    "softmax_dropout",
    "softmax_dropout_backward",
    "synchronize",
]
