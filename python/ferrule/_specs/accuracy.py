"""How close a result must be to its f64 formula."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ferrule._specs.arena import Array, bits

# For each element, and for each row's norm. 16-bit types get one unit in the last place instead.
_RELATIVE = {4: (1e-5, 1e-6), 8: (1e-12, 1e-14)}


class MismatchError(AssertionError):
    pass


@dataclass(frozen=True)
class Expected:
    """What one output should hold."""

    values: Array  # In f64, or else in the output's own type, to be matched bit for bit.
    target: Array | None = None  # The memory that it is written to. None means a new array.
    largest_term: Array | None = None  # What to measure errors against, where terms cancel.
    row_axis: int | None = None  # None measures the norm of the whole.
    in_f32: bool = False  # Whether the arithmetic is f32 even for an f64 output.
    gain: float = 1  # What multiplies a value after it may have been flushed to zero.
    up_to: Array | None = None  # For integers that may be anything from `values` to these.

    @property
    def size(self) -> Array:
        return np.asarray(abs(self.values if self.largest_term is None else self.largest_term))

    def last_place(self, dtype: np.dtype[Any]) -> Array:
        """Return the unit that each element's error is counted in."""
        info = ml_dtypes.finfo(dtype)
        size = np.fmax(np.fmax(self.size, abs(self.values)), float(info.tiny))
        return np.asarray(np.exp2(np.floor(np.log2(size)) - info.nmant))


def compare(actual: Array, expected: Expected) -> None:
    """Raise MismatchError unless `actual` is as accurate as its type promises."""
    if actual.shape != expected.values.shape:
        raise MismatchError(f"shape is {actual.shape}, expected {expected.values.shape}")
    with np.errstate(all="ignore"):
        if expected.up_to is not None:
            _report((actual < expected.values) | (actual > expected.up_to), actual, expected.values)
        elif expected.values.dtype == np.float64:
            narrowed = expected.in_f32 and actual.itemsize == 8
            _compare_rounded(actual.astype(np.float32) if narrowed else actual, expected)
        else:
            _compare_bits(actual, expected.values)


def _compare_bits(actual: Array, wanted: Array) -> None:
    wrong = bits(actual) != bits(wanted)
    if wanted.itemsize == 1:  # fp8 has several NaNs, and any will do.
        wrong &= ~(np.isnan(actual.view(wanted.dtype)) & np.isnan(wanted))
    _report(wrong, actual, wanted)


def _compare_rounded(actual: Array, expected: Expected) -> None:
    got, wanted = actual.astype(np.float64), expected.values
    size = expected.size
    if actual.itemsize == 2:
        allowed = expected.last_place(actual.dtype)
    else:
        allowed = _RELATIVE[actual.itemsize][0] * size
    flushed = expected.gain * 2.0 ** (-1022 if actual.itemsize == 8 else -126)
    allowed = np.where(size == 0, 0, np.where(size < flushed, np.fmax(flushed, allowed), allowed))

    error = np.where((got == 0) & (np.abs(wanted) < flushed), 0, np.abs(got - wanted))
    same_special = np.where(np.isnan(wanted), np.isnan(got), got == wanted.astype(actual.dtype))
    _report(~(same_special | (np.isfinite(wanted) & (error <= allowed))), got, wanted)

    if actual.itemsize > 2:
        axis = expected.row_axis if actual.ndim else None
        error_norm, norm = (
            np.sqrt(np.sum(np.square(part), axis, where=np.isfinite(error) & (size >= flushed)))
            for part in (error, size)
        )
        if np.any(error_norm > _RELATIVE[actual.itemsize][1] * norm):
            raise MismatchError(f"relative error in norm is {np.nanmax(error_norm / norm):.3g}")


def _report(wrong: Array, actual: Array, wanted: Array) -> None:
    if np.any(wrong):
        index = tuple(int(i) for i in np.argwhere(wrong)[0])
        raise MismatchError(
            f"{wrong.sum()} of {wrong.size} elements are wrong; the first, at {index}, "
            f"is {actual[index]}, expected {wanted[index]}"
        )
