"""Arrays in chosen memory layouts, with sentinels around them and in every gap."""

import math
from typing import Any, Literal, get_args

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
Layout = Literal["dense", "padded", "stepped", "transposed", "reversed", "shuffled", "permuted"]
LAYOUTS: tuple[Layout, ...] = get_args(Layout)[:-1]  # "shuffled" covers the last.

DTYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f64": np.dtype(np.float64),
    "i32": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
    "u8": np.dtype(np.uint8),
    "fp8_e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "fp8_e5m2": np.dtype(ml_dtypes.float8_e5m2),
}
DATA_TYPES = ("f32", "f16", "bf16")
FLOATING_TYPES = (*DATA_TYPES, "f64")

# NaN in every floating type, so a stray read shows in the result as a stray write does here.
_SENTINEL = 0xFF
_MARGIN = 256
_ALIGNMENT = 64


class Arena:
    """Makes the arrays of one case, and remembers the buffers that hold them."""

    def __init__(self, seed: int = 0) -> None:
        self.rng = np.random.default_rng(seed)
        self.buffers: list[Array] = []

    def blank(self, shape: Shape, dtype: str, layout: Layout = "dense") -> Array:
        """Return an array that holds only sentinels."""
        if layout == "dense" or not shape:
            return self._dense(shape, DTYPES[dtype])
        *outer, last = shape
        match layout:
            case "padded":  # Rows have gaps between them, and start at odd addresses.
                return self.blank((*outer, last + 3), dtype)[..., 1 : last + 1]
            case "stepped":
                return self.blank((*outer, 2 * last), dtype)[..., 1::2]
            case "transposed":
                return self.blank(shape[::-1], dtype).T
            case "reversed":
                return np.flip(self.blank(shape, dtype))
            case "permuted":
                order = self.rng.permutation(len(shape))
                return self.blank(tuple(shape[i] for i in order), dtype).transpose(order.argsort())
            case "shuffled":  # Axes in any order, each with a step of either sign.
                order = self.rng.permutation(len(shape))
                steps = self.rng.choice([1, 1, 1, 1, -1, 2, -3], len(shape))
                whole = self.blank(tuple(shape[i] * abs(steps[i]) for i in order), dtype)
                return whole.transpose(np.argsort(order))[tuple(np.s_[::step] for step in steps)]

    def output(
        self, shape: Shape, dtype: str, out: Any, input: Array | None = None
    ) -> Array | None:
        """Return what to pass as `out`, which is "new", "in_place" or a layout."""
        if out in ("new", "in_place"):
            return input if out == "in_place" else None
        return self.blank(shape, dtype, out)

    def place(self, values: ArrayLike, dtype: str, layout: Layout = "dense") -> Array:
        array = self.blank(np.shape(values), dtype, layout)
        array[...] = values
        return array

    def normal(self, shape: Shape, dtype: str, layout: Layout = "dense", scale: float = 3) -> Array:
        precision = np.float64 if dtype == "f64" else np.float32
        return self.place(scale * self.rng.standard_normal(shape, precision), dtype, layout)

    def _dense(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        size = int(np.prod(shape)) * dtype.itemsize
        buffer = np.full(size + 2 * _MARGIN + _ALIGNMENT, _SENTINEL, np.uint8)
        self.buffers.append(buffer)
        start = _MARGIN + -buffer.ctypes.data % _ALIGNMENT
        return buffer[start : start + size].view(dtype).reshape(shape)


class QuickArena(Arena):
    """For a GPU's benchmarks, whose values would take far longer to draw than to time."""

    _PERIOD = 1_048_573  # A prime, so that rows differ.

    def normal(self, shape: Shape, dtype: str, layout: Layout = "dense", scale: float = 3) -> Array:
        drawn = super().normal((min(math.prod(shape), self._PERIOD),), dtype, scale=scale)
        array = self.blank(shape, dtype, layout)
        bits(array)[...] = np.resize(bits(drawn), shape)
        return array


def bits(array: Array) -> Array:
    """View an array as unsigned integers, to compare or copy it exactly."""
    return array.view(f"u{array.itemsize}")
