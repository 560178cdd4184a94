"""silu_and_mul, gelu_and_mul and gelu."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from ferrule._specs.accuracy import Expected
from ferrule._specs.arena import DATA_TYPES, LAYOUTS, Arena, Array, Layout, Shape, bits
from ferrule._specs.draw import Draw
from ferrule._specs.spec import Arguments, Case, Spec

_erfc = np.vectorize(math.erfc, [np.float64])


def _formula(name: str, x: Array, out: Array | None, approximate: str = "none") -> list[Expected]:
    wide = x.astype(np.float64)
    gate, up = (wide, 1) if name == "gelu" else np.split(wide, 2, -1)
    if name == "silu_and_mul":
        weight = 1 / (1 + np.exp(-gate))
    elif approximate == "tanh":
        weight = 1 / (1 + np.exp(-math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)))
    else:
        weight = _erfc(-gate / math.sqrt(2)) / 2
    result = np.asarray(gate * weight * up)
    # Far into the tail, rounding the exponent to f32 alone moves the result by this much more.
    growth = np.fmax(1, -np.log(np.fmax(weight, 1e-80)) / 16) if x.itemsize == 4 else 1
    return [Expected(result, out, np.asarray(abs(result) * growth))]


def _arguments(
    arena: Arena,
    name: str,
    shape: Shape,
    dtype: str,
    x: Layout = "dense",
    out: Any = "dense",
    **options: Any,
) -> Arguments:
    """`shape` is the result's."""
    values = arena.normal(shape if name == "gelu" else (*shape[:-1], 2 * shape[-1]), dtype, x)
    return {"x": values, "out": arena.output(shape, dtype, out, values)} | options


def _every_value(arena: Arena, name: str, dtype: str, up: float, **options: Any) -> Arguments:
    """All 16-bit patterns, which in f32 are the top bits."""
    arguments = _arguments(arena, name, (2**16,), dtype, **options)
    x = arguments["x"]
    x[2**16 :] = up
    bits(x)[: 2**16] = np.arange(2**16) << (8 * x.itemsize - 16)
    return arguments


def _variants(name: str) -> list[dict[str, str]]:
    return [{}] if name == "silu_and_mul" else [{}, {"approximate": "tanh"}]


def _cases(name: str) -> Iterator[Case]:
    outs = (*LAYOUTS, "new", *["in_place"] * (name == "gelu"))
    for dtype, options in product(DATA_TYPES, _variants(name)):
        case = partial(Case, _arguments, name, **options)
        for x, out in product(LAYOUTS, outs):
            yield case((3, 11, 37), dtype, x=x, out=out)
        for up in (1, -0.3, 1e4 if dtype == "f16" else 1e20)[: 1 if name == "gelu" else 3]:
            yield Case(_every_value, name, dtype, up, **options)
        for shape, layout in product(
            [(2, 4096), (3, 4097), (70, 300), (20001,)], ("dense", "transposed", "stepped")
        ):
            yield case(shape, dtype, x=layout, out=outs[-1])
    for length, layout, out in product((1, 3, 14), ("dense", "transposed", "padded"), LAYOUTS[:2]):
        yield Case(_arguments, name, (2, 1500, length), DATA_TYPES[length % 3], x=layout, out=out)
    for layout in ("dense", "transposed"):
        yield Case(_arguments, name, (70, 3, 41), "f32", x=layout, out="transposed")
    if name == "silu_and_mul":  # Large enough for streaming stores.
        yield Case(_arguments, name, (1120, 5001), "f32", out="padded")
    for length in range(1, 1101):
        yield Case(_arguments, name, (2, length), DATA_TYPES[length % 3], x="padded")
    for shape in [
        (0, 5),
        (5, 0),
        (1, 1),
        (70000, 1, 3),
        (1, 70000, 1),
        (9, 30001),
        *[()] * (name == "gelu"),
    ]:
        yield Case(_arguments, name, shape, "bf16")


def _benchmarks(name: str) -> Iterator[Case]:
    shapes = [(1, 1536), (8, 14336), (777, 1001), (512, 11008)]
    for dtype, options, shape in product(DATA_TYPES, _variants(name), shapes):
        yield Case(_arguments, name, shape, dtype, **options)


def _gpu_benchmarks(name: str) -> Iterator[Case]:
    for options in _variants(name):
        yield Case(_arguments, name, (4096, 14336), "bf16", **options)
    if name == "silu_and_mul":
        yield Case(_arguments, name, (32, 14336), "bf16")


def _draw(name: str, draw: Draw) -> Case:
    options = draw.choice(_variants(name)) | draw.layouts(x=0.3, out=0.1)
    return Case(_arguments, name, draw.shape(1, 3), draw.dtype(), **options)


def _bytes_moved(x: Array, out: Array, **_: Any) -> int:
    return x.nbytes + out.nbytes


SPECS = [
    Spec(
        name,
        partial(_formula, name),
        partial(_cases, name),
        partial(_benchmarks, name),
        partial(_gpu_benchmarks, name),
        _bytes_moved,
        draw=partial(_draw, name),
    )
    for name in ("silu_and_mul", "gelu_and_mul", "gelu")
]
