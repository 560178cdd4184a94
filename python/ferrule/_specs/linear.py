from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from ferrule._specs.accuracy import Expected
from ferrule._specs.arena import DATA_TYPES, FLOATING_TYPES, LAYOUTS, Arena, Array, Layout, Shape
from ferrule._specs.draw import Draw
from ferrule._specs.spec import Arguments, Case, Spec


def _formula(
    x: Array, weight: Array, out: Array | None, bias: Array | None = None
) -> list[Expected]:
    a, w = x.astype(np.float64), weight.astype(np.float64).T
    b = 0 if bias is None else bias.astype(np.float64)
    result = a @ w + b
    # Terms cancel, so errors are measured against their norm.
    return [Expected(result, out, np.fmax(abs(result), np.sqrt((a * a) @ (w * w) + b * b)))]


def _arguments(
    arena: Arena,
    rows: Shape,
    columns: int,
    depth: int,
    dtype: str,
    x: Layout = "dense",
    weight: Layout = "dense",
    out: Any = "dense",
    bias: tuple[str, Layout] | None = None,
) -> Arguments:
    return {
        "x": arena.normal((*rows, depth), dtype, x),
        "weight": arena.normal((columns, depth), dtype, weight, scale=0.1),
        "bias": None if bias is None else arena.normal((columns,), *bias),
        "out": arena.output((*rows, columns), dtype, out),
    }


def _special(arena: Arena, rows: int, dtype: str) -> Arguments:
    """NaN and infinity reach their own row or column alone."""
    arguments = _arguments(arena, (rows,), 70, 45, dtype)
    arguments["x"][1, -1], arguments["x"][-1, 0] = np.nan, np.inf
    arguments["weight"][-1, -1], arguments["weight"][3, 44] = -np.inf, np.nan
    return arguments


def _expanded(arena: Arena, rows: int, dtype: str) -> Arguments:
    arguments = _arguments(arena, (rows,), 40, 64, dtype, bias=(dtype, "dense"))
    return arguments | {
        name: np.broadcast_to(arguments[name][:1], arguments[name].shape)
        for name in ("x", "weight", "bias")
    }


def _cases() -> Iterator[Case]:
    for dtype, rows in product(DATA_TYPES, [(2, 3), (3, 11)]):
        for x, weight in product(LAYOUTS, LAYOUTS):
            yield Case(_arguments, rows, 37, 70, dtype, x=x, weight=weight)
        for out in (*LAYOUTS, "new"):
            yield Case(_arguments, rows, 300, 38, dtype, out=out)
        for bias in product(FLOATING_TYPES, LAYOUTS):
            yield Case(_arguments, rows, 150, 20, dtype, bias=bias)
    for dtype in DATA_TYPES:
        for count in range(1, 34):
            yield Case(_arguments, (count,), 67, 515, dtype, bias=(dtype, "dense"))
        for count in (4, 40):
            yield Case(_special, count, dtype)
            yield Case(_expanded, count, dtype)
            yield Case(_arguments, (count,), 9, 0, dtype, bias=(dtype, "dense"))
            yield Case(_arguments, (count,), 70, 14336, dtype)
            yield Case(_arguments, (count,), 90, 1900, dtype, weight="transposed")
            yield Case(_arguments, (count,), 601, 33, dtype, weight="transposed")
        for count in range(1, 10):
            yield Case(_arguments, (count,), 2500 // count, 259 + count, dtype, weight="transposed")
        yield Case(_arguments, (1,), 70, 14336, dtype, weight="transposed")
        yield Case(_arguments, (601,), 333, 900, dtype, bias=("f32", "dense"))
        yield Case(_arguments, (), 5, 7, dtype, out="new")
    for size in range(1, 1101):
        count, dtype = (3, 26)[size // 3 % 2], DATA_TYPES[size % 3]
        yield Case(_arguments, (count,), 5, size, dtype)
        yield Case(_arguments, (count,), size, 6, dtype)
    for index, depth in enumerate(range(1100, 30000, 421)):  # Sums are cut into slices.
        yield Case(_arguments, ((7, 25)[index % 2],), 3, depth, DATA_TYPES[index % 3])
    for shape, columns in [((0,), 3), ((3,), 0), ((70000,), 2), ((70000, 1), 2), ((1,), 70000)]:
        yield Case(_arguments, shape, columns, 2, "bf16")


def _benchmarks() -> Iterator[Case]:
    few = [(1, 3072, 576), (1, 14336, 4096), (3, 49152, 576), (8, 4096, 11008), (8, 32000, 896)]
    many = [
        (16, 4096, 4096),
        (64, 4864, 896),
        (512, 576, 1536),
        (333, 1001, 777),
        (1024, 4096, 4096),
    ]
    for dtype, (rows, columns, depth) in product(DATA_TYPES, few + many):
        yield Case(_arguments, (rows,), columns, depth, dtype)


def _gpu_benchmarks() -> Iterator[Case]:
    for shape in [(1, 28672, 4096), (32, 4096, 14336), (4096, 6144, 4096)]:
        yield Case(_arguments, shape[:1], *shape[1:], "bf16")


def _draw(draw: Draw) -> Case:
    weights, dtype = draw.elements(), draw.dtype()
    depth = draw.between(weights**0.3, weights**0.7)
    columns = max(weights // depth, 1)
    most_rows = 8 if draw.chance(0.4) else min(4096, 10**10 // weights, 3 * 10**7 // columns)
    options = draw.layouts(x=0.15, weight=0.25)
    options |= {"bias": (dtype, "dense")} if draw.chance(0.3) else {}
    return Case(_arguments, (draw.between(1, most_rows),), columns, depth, dtype, **options)


def _bytes_moved(x: Array, weight: Array, **_: Any) -> int:
    return x.nbytes + weight.nbytes


def _multiply_adds(x: Array, weight: Array, **_: Any) -> int:
    return x.size * len(weight)


SPEC = Spec(
    "linear",
    _formula,
    _cases,
    _benchmarks,
    _gpu_benchmarks,
    _bytes_moved,
    draw=_draw,
    multiply_adds=_multiply_adds,
)
