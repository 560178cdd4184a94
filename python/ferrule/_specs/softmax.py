"""softmax and causal_softmax."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from ferrule._specs.accuracy import Expected
from ferrule._specs.arena import (
    DATA_TYPES,
    FLOATING_TYPES,
    LAYOUTS,
    Arena,
    Array,
    Layout,
    Shape,
    bits,
)
from ferrule._specs.draw import Draw
from ferrule._specs.spec import Arguments, Case, Spec

# Each side of every row length at which the CPU's or the GPU's kernel changes its method.
THRESHOLDS = (2047, 2048, 2049, 4096, 4097, 6145, 8192, 8193, 16383, 16384, 16385, 32768, 32769)
CLUSTER_THRESHOLDS = (65536, 65537, 131072, 131073, 262144, 262145)


def softmax_f64(x: Array, axis: int) -> Array:
    wide = x.astype(np.float64)
    axes = axis if x.ndim else None
    # Extended precision, as NumPy sums across an outer axis one term at a time.
    exponentials = np.exp(wide - wide.max(axes, keepdims=True, initial=-np.inf))
    total = exponentials.sum(axes, np.longdouble, keepdims=True).astype(np.float64)
    return np.asarray(exponentials / total)


def _formula(
    x: Array, dim: int = -1, dtype: Any = None, out: Array | None = None
) -> list[Expected]:
    return [Expected(softmax_f64(x, dim), out, row_axis=dim)]


def causal_mask(shape: Shape) -> Array:
    *_, queries, keys = shape
    return np.tri(queries, keys, keys - queries, dtype=bool)


def _causal_formula(x: Array, out: Array | None = None) -> list[Expected]:
    visible = causal_mask(x.shape)
    probabilities = softmax_f64(np.where(visible, x.astype(np.float64), -np.inf), -1)
    return [Expected(np.where(visible, probabilities, 0), out, row_axis=-1)]


def _arguments(
    arena: Arena,
    shape: Shape,
    dtype: str,
    dim: int | None = None,
    x: Layout = "dense",
    out: str = "dense",
    scale: float = 3,
    to: str | None = None,
) -> Arguments:
    values = arena.normal(shape, dtype, x, scale)
    arguments: Arguments = {"x": values, "out": arena.output(shape, to or dtype, out, values)}
    if dim is not None:
        arguments["dim"] = dim
    if to is not None:
        arguments["dtype"] = arguments["out"].dtype
    return arguments


def special_rows(arena: Arena, length: int, dtype: str) -> Array:
    """Return rows of infinities, NaN and extremes, each between ordinary rows."""
    lowest = -65504 if dtype == "f16" else -3e38
    rows = []
    for place in sorted({0, length // 3, length - 1}):
        for rest, value in [
            (None, np.nan),
            (None, np.inf),
            (None, -np.inf),
            (-np.inf, 0),
            (-np.inf, -np.inf),
            (-np.inf, np.nan),
            (lowest, lowest),
            (lowest, -lowest),
            (-16.7, 0),  # Each of the rest is just too small to change a sum of 1.
        ]:
            row = arena.rng.normal(size=length) if rest is None else np.full(length, rest, float)
            row[place] = value
            rows += [row, arena.rng.normal(size=length)]
    return np.array(rows)


def _special(arena: Arena, length: int, dtype: str, layout: Layout = "dense") -> Arguments:
    x = arena.place(special_rows(arena, length, dtype), dtype, layout)
    return {"x": x, "out": arena.blank(x.shape, dtype, layout)}


def every_value(arena: Arena, dtype: str, to: str) -> Arguments:
    """Each 16-bit pattern beside a 0, so that the exponential of every value is taken."""
    x = arena.place(np.zeros((2**16, 2)), dtype)
    bits(x)[:, 1] = np.arange(2**16)
    out = arena.blank(x.shape, to)
    return {"x": x, "dtype": out.dtype, "out": out}


def _shared_cases() -> Iterator[Case]:
    for dtype in FLOATING_TYPES:
        for layout, out in product(LAYOUTS, (*LAYOUTS, "in_place", "new")):
            yield Case(_arguments, (3, 21, 37), dtype, x=layout, out=out)
        for length in (1, 2, 7, 19, 64, 300, 5000):
            yield Case(_special, length, dtype)
            yield Case(_special, length, dtype, "transposed")
        for length in THRESHOLDS:
            yield Case(_arguments, (3, length), dtype, out="in_place" if length % 2 else "dense")
        for length in CLUSTER_THRESHOLDS:
            yield Case(_arguments, (1, length), dtype)
        yield Case(_special, 33000, dtype)
        yield Case(_arguments, (2, 40000), dtype, scale=40)
        yield Case(_arguments, (40, 500), dtype, scale=40)
        yield Case(_arguments, (37, 4500), dtype, x="transposed")
        yield Case(_arguments, (37, 4500), dtype, out="transposed")
        yield Case(_arguments, (2, 1, 3, 2, 1, 2, 3, 9), dtype, x="shuffled", out="shuffled")
    for length in range(1, 1101):
        yield Case(_arguments, (3, length), FLOATING_TYPES[length % 3])
    for shape in [(0, 5), (5, 0), (2, 0, 3), (70000, 1, 2, 3), (1, 70000, 2, 3), (2, 70000, 3)]:
        yield Case(_arguments, shape, "f16")
    # Too long to keep between passes, and large enough to be streamed.
    yield Case(_arguments, (2, 1_100_003), "bf16", out="in_place")
    yield Case(_arguments, (8400, 1001), "f32")


def _every_axis(shape: Shape, dtype: str) -> Iterator[Case]:
    for dim, out in product(range(len(shape)), ("dense", "in_place")):
        yield Case(_arguments, shape, dtype, dim, out=out)


def _large_cases() -> Iterator[Case]:
    for dtype in ("f32", "bf16"):
        yield from _every_axis((12, 16, 512, 512), dtype)


def axis_cases() -> Iterator[Case]:
    yield from _shared_cases()
    for dtype in FLOATING_TYPES:
        for dim, layout in product(range(-1, 3), LAYOUTS):
            yield Case(_arguments, (5, 12, 3, 70), dtype, dim, x=layout, out="in_place")
            yield Case(_arguments, (9, 67, 35, 2), dtype, dim, x=layout)
        for length in range(1, 35):
            yield Case(_arguments, (700, length), dtype)
            yield Case(_arguments, (130, length), dtype, 0)
        for to in FLOATING_TYPES:
            yield Case(_arguments, (17, 45), dtype, to=to)
            yield Case(_arguments, (17, 45), dtype, 0, to=to)
        yield Case(_arguments, (), dtype)
        yield Case(_arguments, (), dtype, 0, out="new")
        yield Case(_arguments, (1500, 300), dtype, 0)
        for length, more in product((256, 512, 1024, 4096, 8192), (0, 1)):
            yield Case(_arguments, (length + more, 40 + more), dtype, 0)
        yield from _every_axis((4, 4), dtype)
    for dtype, to in product(("f16", "bf16"), FLOATING_TYPES):
        yield Case(every_value, dtype, to)
    yield Case(_arguments, (32769, 33), "f32", 0)
    yield Case(_arguments, (0, 9), "f32", 0)


def _cases() -> Iterator[Case]:
    yield from axis_cases()
    yield from _every_axis((1, 16, 512, 512), "f16")
    for shape in [
        (32768, 9),
        (32769, 9),
        (70000, 3),
        (32768, 33),
        (131072, 32),
        (131073, 64),
    ]:
        yield Case(_arguments, shape, "f32", 0)
    yield Case(_arguments, (8_400_001,), "f32")
    yield Case(_arguments, (4200, 33, 61), "f32", 1)
    yield Case(_arguments, (1700, 5001), "f32", out="padded")


def _causal_cases() -> Iterator[Case]:
    yield from _shared_cases()
    for dtype, shape in product(
        FLOATING_TYPES,
        [(1, 1), (4, 1, 33), (5, 8, 8), (2, 70, 70), (3, 50, 9), (300, 300), (200, 129)],
    ):
        yield Case(_arguments, shape, dtype)
    yield Case(_arguments, (2300, 2200), "f16", out="in_place")


def _benchmarks() -> Iterator[Case]:
    for dtype in DATA_TYPES:
        for shape in [
            (8, 100),
            (512, 512),
            (16384, 64),
            (50000, 5),
            (3000, 77),
            (1000, 1023),
            (1, 128256),
            (32, 50257),
            (4096, 4096),
        ]:
            yield Case(_arguments, shape, dtype)
        yield Case(_arguments, (2048, 2048), dtype, dim=0)
        yield Case(_arguments, (8, 21, 127, 127), dtype, dim=1)
        yield Case(_arguments, (16, 512, 512), dtype, dim=1)
        yield Case(_arguments, (2000, 333), dtype, x="padded")
        yield Case(_arguments, (1024, 500), dtype, x="stepped")
        yield Case(_arguments, (768, 1000), dtype, x="transposed")


def _gpu_benchmarks() -> Iterator[Case]:
    for size, dtype in product((4096, 8192, 16384), DATA_TYPES):
        yield Case(_arguments, (size, size), dtype)
    for dim, dtype in product(range(4), ("f32", "f16")):
        yield Case(_arguments, (12, 16, 512, 512), dtype, dim=dim)
    yield Case(_arguments, (1, 128256), "f32")
    yield Case(_arguments, (32, 50257), "bf16")
    yield Case(_arguments, (4, 1 << 21), "f32")
    yield Case(_arguments, (300_000, 77), "bf16")
    yield Case(_arguments, (4096, 4096), "bf16", dim=0)


def _causal_gpu_benchmarks() -> Iterator[Case]:
    yield Case(_arguments, (16, 2048, 2048), "bf16")
    yield Case(_arguments, (384, 197, 197), "f32")


def _causal_benchmarks() -> Iterator[Case]:
    for dtype, shape in product(DATA_TYPES, [(32, 5, 1001), (12, 197, 197), (8, 1024, 1024)]):
        yield Case(_arguments, shape, dtype)


def _draw(draw: Draw) -> Case:
    shape, dtype = draw.shape(), "f64" if draw.chance(0.1) else draw.dtype()
    return Case(_arguments, shape, dtype, dim=draw.axis(shape), **draw.layouts(x=0.35, out=0.1))


def draw_causal_shape(draw: Draw) -> Shape:
    *batch, one, other = draw.shape(2)
    side = math.isqrt(one * other)
    return (*batch, *((side, side) if draw.chance(0.5) else sorted((one, other))))


def _causal_draw(draw: Draw) -> Case:
    return Case(_arguments, draw_causal_shape(draw), draw.dtype(), **draw.layouts(x=0.25))


def _bytes_moved(x: Array, **_: Any) -> int:
    return 2 * x.nbytes


SOFTMAX = Spec(
    "softmax",
    _formula,
    _cases,
    _benchmarks,
    _gpu_benchmarks,
    _bytes_moved,
    draw=_draw,
    large_cases=_large_cases,
)
CAUSAL_SOFTMAX = Spec(
    "causal_softmax",
    _causal_formula,
    _causal_cases,
    _causal_benchmarks,
    _causal_gpu_benchmarks,
    _bytes_moved,
    draw=_causal_draw,
)
