"""How the case list applies on Ascend, which lacks some types and has its own dropout mask."""

import dataclasses
import math
from functools import partial

import numpy as np

from ferrule._specs import softmax_dropout
from ferrule._specs.accuracy import MismatchError
from ferrule._specs.arena import Arena, Array, Shape
from ferrule._specs.spec import Arguments, Executor, Spec

ON_HOST = ("seq_lens", "cu_seqlens_q")


def lacks(arguments: Arguments) -> str | None:
    """Return what these arguments need and the hardware does not have, if anything."""
    arrays = [value for value in arguments.values() if isinstance(value, np.ndarray)]
    if any(array.dtype == np.float64 for array in arrays):
        return "float64"
    if any(stride < 0 for array in arrays for stride in array.strides):
        return "negative stride"
    return None


def with_own_mask(spec: Spec, execute: Executor) -> Spec:
    """Return the spec with a formula that asks the device which elements dropout keeps."""
    if "dropout" not in spec.name:
        return spec
    return dataclasses.replace(spec, formula=partial(spec.formula, keeps=partial(_keeps, execute)))


def _keeps(execute: Executor, shape: Shape, dropout_prob: float, seed: int, offset: int) -> Array:
    """Asks with one dense f32 row, so the mask must not depend on shape, layout or type."""
    count = math.prod(shape)
    zeros = Arena().place(np.zeros(count), "f32")
    arguments = {"input": zeros, "dropout_prob": dropout_prob, "seed": seed, "offset": offset}
    kept: Array = np.asarray(execute(softmax_dropout.SPEC, arguments)) != 0
    dropped, mean = count - kept.sum(), count * dropout_prob
    if abs(dropped - mean) > 6 * math.sqrt(mean * (1 - dropout_prob)) + 2:
        raise MismatchError(f"dropout_prob {dropout_prob} dropped {dropped} of {count} elements")
    return kept.reshape(shape)
