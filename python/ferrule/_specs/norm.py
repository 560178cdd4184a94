"""rms_norm, layer_norm and their gradients."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from ferrule._specs.accuracy import Expected
from ferrule._specs.arena import DATA_TYPES, FLOATING_TYPES, LAYOUTS, Arena, Array, Layout, Shape
from ferrule._specs.draw import Draw
from ferrule._specs.spec import Arguments, Case, Spec


def _mean(values: Array) -> Array:
    return np.asarray(values.sum(-1, keepdims=True) / max(values.shape[-1], 1))


def _normalised(x: Array, eps: float, centres: bool) -> tuple[Array, Array, Array]:
    """Return the normalised x, the size of the terms that cancel in it, and 1 / deviation."""
    wide = x.astype(np.float64)
    if centres:
        wide = wide - _mean(wide)
    gain = 1 / np.sqrt(_mean(wide * wide) + eps)
    n = wide * gain
    return n, np.maximum(abs(n), _mean(abs(n)) if centres else 0), gain


def _wide(values: Array | None, if_absent: float) -> Array:
    return np.asarray(if_absent if values is None else values).astype(np.float64)


def formula(
    centres: bool,
    x: Array,
    eps: float,
    out: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
) -> list[Expected]:
    n, size, _ = _normalised(x, eps, centres)
    w, b = _wide(weight, 1), _wide(bias, 0)
    return [Expected(n * w + b, out, np.maximum(size * abs(w), abs(b)), row_axis=-1)]


def _backward_formula(
    centres: bool,
    grad_out: Array,
    x: Array,
    eps: float,
    out: Array | None,
    weight: Array | None = None,
    **targets: Array,
) -> list[Expected]:
    n, size, gain = _normalised(x, eps, centres)
    g = grad_out.astype(np.float64)
    h = g * _wide(weight, 1)
    dx = (h - (_mean(h) if centres else 0) - n * _mean(h * n)) * gain
    largest = np.maximum(np.maximum(abs(h), _mean(abs(h)) * centres), size * _mean(abs(h) * size))
    outputs = [Expected(dx, out, largest * gain, row_axis=-1)]
    rows = tuple(range(x.ndim - 1))
    for name, terms, sizes in [("grad_weight", g * n, abs(g) * size), ("grad_bias", g, abs(g))]:
        if name in targets:
            total = terms.sum(rows)
            scale = np.maximum(abs(total), sizes.max(rows, initial=0))
            outputs.append(Expected(total, targets[name], scale, in_f32=True))
    return outputs


def _arguments(
    arena: Arena,
    name: str,
    shape: Shape,
    dtype: str,
    x: Layout = "dense",
    out: Any = "dense",
    columns: tuple[str, Layout] | None = None,
    affine: bool = True,
    scale: float = 3,
    mean: float = 0,
    eps: float = 1e-5,
) -> Arguments:
    """`columns` describes the weight and bias."""
    values = arena.place(mean + scale * arena.rng.standard_normal(shape, np.float32), dtype, x)
    arguments = {"x": values, "eps": eps, "out": arena.output(shape, dtype, out, values)}
    columns = columns or (dtype, "dense")
    names = ("weight", "bias")[: affine * (1 + name.startswith("layer"))]
    if not name.endswith("backward"):
        return arguments | {own: arena.normal(shape[-1:], *columns) for own in names}
    arguments["grad_out"] = arena.normal(shape, dtype, x)
    arguments |= {own: arena.normal(shape[-1:], *columns) for own in names[:1]}
    return arguments | {f"grad_{own}": arena.blank(shape[-1:], *columns) for own in names}


def _special(arena: Arena, name: str, length: int, dtype: str) -> Arguments:
    """Rows of zeros, of one value, and with NaN or infinity, each beside ordinary rows."""
    arguments = _arguments(arena, name, (9, length), dtype, affine=False)
    x = arguments["x"]
    x[1], x[3], x[5, -1], x[7, 0] = 0, 1234.5, np.nan, np.inf
    if dtype != "f16":
        x[8] = 2.0**100  # Once it is scaled, eps must not vanish.
    return arguments


def _cases(name: str) -> Iterator[Case]:
    case = partial(Case, _arguments, name)
    outs = (*LAYOUTS, "new") if name.endswith("backward") else (*LAYOUTS, "new", "in_place")
    for dtype in DATA_TYPES:
        for x, out in product(LAYOUTS, outs):
            yield case((3, 11, 37), dtype, x=x, out=out)
        for columns in product(FLOATING_TYPES, LAYOUTS):
            yield case((5, 70), dtype, columns=columns)
        for length in (2048, 2049, 8192, 8193, 16384, 16385, 70001):
            yield case((2, length), dtype, out=outs[-1])
        for rows, layout in product([(2,), (5, 8), (65,)], ("dense", "transposed")):
            yield case((*rows, 8200), dtype, x=layout, columns=("f32", "stepped"), mean=20)
        for length, layout in product(range(1, 10), ("dense", "padded", "transposed")):
            yield case((2, 1100, length), dtype, x=layout, out=outs[-1], mean=length % 2 * 100)
        for length in (1, 2, 7, 300, 37000):
            yield Case(_special, name, length, dtype)
        yield case((40,), dtype, affine=False)
        yield case((3000, 24), dtype)
        yield case((5, 256), dtype, mean=1234, scale=0.25 if dtype == "f32" else 20)
    # Squares that overflow or vanish in f32.
    for dtype, scale, eps in product(("f32", "bf16"), (1e36, 1e19, 1e-15, 1e-25), (0, 1e-5)):
        for length in (4, 100, 17000):
            yield case((4, length), dtype, scale=scale, eps=eps)
    for length in range(1, 1101):
        yield case((3, length), DATA_TYPES[length % 3])
    for shape in [(0, 5), (5, 0), (70000, 1, 3), (1, 70000, 3)]:
        yield case(shape, "bf16")


def _benchmarks(name: str) -> Iterator[Case]:
    for dtype, shape in product(DATA_TYPES, [(1, 4096), (16384, 64), (777, 1001), (2048, 4096)]):
        yield Case(_arguments, name, shape, dtype)


def _gpu_benchmarks(name: str) -> Iterator[Case]:
    yield Case(_arguments, name, (16384, 4096), "bf16")


def _draw(name: str, draw: Draw) -> Case:
    return Case(_arguments, name, draw.shape(1, 3), draw.dtype(), **draw.layouts(x=0.3))


def _bytes_moved(x: Array, **rest: Any) -> int:
    return (2 + ("grad_out" in rest)) * x.nbytes


def _formula_of(name: str) -> Callable[..., list[Expected]]:
    centres = name.startswith("layer")
    return partial(_backward_formula, centres) if "backward" in name else partial(formula, centres)


SPECS = [
    Spec(
        name,
        _formula_of(name),
        partial(_cases, name),
        partial(_benchmarks, name),
        partial(_gpu_benchmarks, name),
        _bytes_moved,
        draw=partial(_draw, name),
    )
    for name in ("rms_norm", "layer_norm", "rms_norm_backward", "layer_norm_backward")
]
