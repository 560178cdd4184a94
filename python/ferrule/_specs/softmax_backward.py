"""The gradients of softmax, causal_softmax and softmax_dropout."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from ferrule._specs.accuracy import Expected
from ferrule._specs.arena import DATA_TYPES, FLOATING_TYPES, LAYOUTS, Arena, Array, Layout, Shape
from ferrule._specs.draw import Draw
from ferrule._specs.philox import Keeps, keeps
from ferrule._specs.softmax import (
    CLUSTER_THRESHOLDS,
    THRESHOLDS,
    causal_mask,
    draw_causal_shape,
    softmax_f64,
)
from ferrule._specs.softmax_dropout import draw_addend
from ferrule._specs.spec import Arguments, Case, Spec


def _gradient(g: Array, y: Array, axis: int) -> tuple[Array, Array]:
    """Return the gradient, and the size of the terms that cancel in it."""
    g, y = g.astype(np.float64), y.astype(np.float64)
    axes = axis if y.ndim else None
    dot = np.sum(y * g, axes, np.longdouble, keepdims=True).astype(np.float64)
    size = y * np.maximum(abs(g), np.sum(abs(y * g), axes, keepdims=True))
    return np.asarray(y * (g - dot)), np.asarray(size)


def _formula(
    grad_out: Array, probabilities: Array, out: Array | None, dim: int = -1
) -> list[Expected]:
    values, size = _gradient(grad_out, probabilities, dim)
    return [Expected(values, out, size, row_axis=dim)]


def _causal_formula(grad_out: Array, probabilities: Array, out: Array | None) -> list[Expected]:
    visible = causal_mask(grad_out.shape)
    g, y = (np.where(visible, a.astype(np.float64), 0) for a in (grad_out, probabilities))
    values, size = (np.where(visible, part, 0) for part in _gradient(g, y, -1))
    return [Expected(values, out, size, row_axis=-1)]


def _summed(values: Array, size: Array, target: Array, in_f32: bool) -> Expected:
    lengths = (1,) * (values.ndim - target.ndim) + target.shape
    if values.size == 0 or lengths[-1:] in (
        (),
        (1,),
    ):  # Adding one number to a row changes nothing.
        return Expected(np.zeros(target.shape), target)
    axes = tuple(axis for axis, length in enumerate(lengths) if length == 1)
    total = values.sum(axes, np.longdouble).astype(np.float64).reshape(target.shape)
    largest = np.maximum(abs(total), size.max(axes).reshape(target.shape))
    return Expected(total, target, largest, in_f32=in_f32)


def _dropout_formula(
    grad_out: Array,
    probabilities: Array,
    dropout_prob: float,
    out: Array | None,
    is_training: bool = True,
    seed: Any = 0,
    offset: Any = 0,
    keeps: Keeps = keeps,
    **addends: Array,
) -> list[Expected]:
    g = grad_out.astype(np.float64)
    if is_training and dropout_prob > 0:
        kept = keeps(g.shape, dropout_prob, np.asarray(seed).item(), np.asarray(offset).item())
        gain = 1 / (1 - dropout_prob) if dropout_prob < 1 else 0
        g = np.where(kept, g * gain, 0)
    values, size = _gradient(g, probabilities, -1)
    sums = [_summed(values, size, target, grad_out.itemsize < 8) for target in addends.values()]
    return [Expected(values, out, size, row_axis=-1), *sums]


def _arguments(
    arena: Arena,
    shape: Shape,
    dtype: str,
    dim: int | None = None,
    layouts: tuple[Any, Layout, Any] = ("dense", "dense", "dense"),
) -> Arguments:
    """The layouts are those of grad_out, which may be "expanded", probabilities and out."""
    incoming, saved, out = layouts
    y = softmax_f64(2 * arena.rng.standard_normal(shape, np.float32), -1 if dim is None else dim)
    if incoming == "expanded":
        grad_out = np.broadcast_to(arena.normal((*shape[:-2], 1, shape[-1]), dtype), shape)
    else:
        grad_out = arena.normal(shape, dtype, incoming)
    return {
        "grad_out": grad_out,
        "probabilities": arena.place(y, dtype, saved),
        "out": arena.output(shape, dtype, out),
    } | ({} if dim is None else {"dim": dim})


def _special(arena: Arena, length: int, dtype: str) -> Arguments:
    """A masked row, a one-hot one, and NaN that stays in its own row."""
    arguments = _arguments(arena, (7, length), dtype)
    y, g = arguments["probabilities"], arguments["grad_out"]
    y[0] = y[2] = 0
    y[2, length // 2] = 1
    y[4] = g[6, 0] = np.nan
    return arguments


def _hidden_nan(arena: Arena, shape: Shape, dtype: str) -> Arguments:
    arguments = _arguments(arena, shape, dtype)
    arguments["grad_out"][..., ~causal_mask(shape)] = np.nan
    return arguments


def _dropout(
    arena: Arena,
    shape: Shape,
    dtype: str,
    p: float = 0.1,
    mask: Shape | None = None,
    bias: Shape | None = None,
    addends: tuple[str, Layout] | None = None,
    layout: Layout = "dense",
    **options: Any,
) -> Arguments:
    arguments = _arguments(arena, shape, dtype, layouts=(layout, layout, layout))
    for name, own in [("grad_mask", mask), ("grad_bias", bias)]:
        if own is not None:
            arguments[name] = arena.blank(own, *(addends or (dtype, "dense")))
    return arguments | {"dropout_prob": p, "seed": 2027} | options


def _shared_cases() -> Iterator[Case]:
    for dtype in FLOATING_TYPES:
        for incoming, layout in product((*LAYOUTS, "expanded"), LAYOUTS):
            out = "new" if incoming == "padded" else layout
            yield Case(_arguments, (3, 21, 37), dtype, layouts=(incoming, layout, out))
        for length in (1, 7, 64, 300, 5000):
            yield Case(_special, length, dtype)
        for length in (*THRESHOLDS, *CLUSTER_THRESHOLDS[:4]):
            yield Case(_arguments, (2, length), dtype)
    for length in range(1, 1101):
        yield Case(_arguments, (3, length), FLOATING_TYPES[length % 3])
    for shape in [(0, 5), (5, 0), (70000, 1, 3), (1, 70000, 3)]:
        yield Case(_arguments, shape, "f16")


def _cases() -> Iterator[Case]:
    yield from _shared_cases()
    for dtype in FLOATING_TYPES:
        for dim, layout in product(range(3), LAYOUTS):
            yield Case(_arguments, (5, 12, 3, 70), dtype, dim, (layout, layout, layout))
        for lines in range(1, 35):
            yield Case(_arguments, (41, lines), dtype, 0)
        for length in (256, 513, 1025, 4097, 8193):
            yield Case(_arguments, (length, 41), dtype, 0)
        for shape, incoming in product([(70, 2), (70, 50)], (*LAYOUTS, "expanded")):
            layouts = (incoming, "dense", "dense")
            yield Case(_arguments, shape, dtype, int(shape[1] == 2), layouts)
        yield Case(_arguments, (9, 4100), dtype, 0)
        yield Case(_arguments, (), dtype)
    yield Case(_arguments, (1_100_003,), "f32")


def _causal_cases() -> Iterator[Case]:
    yield from _shared_cases()
    for dtype, shape in product(FLOATING_TYPES, [(1, 1), (5, 8, 8), (3, 50, 9), (2, 300, 301)]):
        yield Case(_hidden_nan, shape, dtype)
    yield Case(_hidden_nan, (1, 36866), "f32")
    yield Case(_arguments, (9, 11, 13), "f32", layouts=("transposed", "dense", "dense"))


def _dropout_cases() -> Iterator[Case]:
    pair = {"mask": (2, 13, 1, 1, 13), "bias": (2, 1, 3, 13, 13)}
    for dtype in FLOATING_TYPES:
        for p in (0, 0.1, 0.999, 1):
            yield Case(_dropout, (2, 13, 3, 13, 13), dtype, p, **pair)
        for addends in product(FLOATING_TYPES, LAYOUTS):
            yield Case(
                _dropout, (3, 20, 35), dtype, mask=(3, 1, 35), bias=(20, 35), addends=addends
            )
        for layout in LAYOUTS:
            yield Case(_dropout, (3, 21, 37), dtype, layout=layout)
            yield Case(_dropout, (19, 2100), dtype, bias=(2100,), layout=layout)
        for broadcast in [(), (1,), (4, 6, 1), (4, 1, 1), (40,), (6, 40), (4, 1, 40), (4, 6, 40)]:
            yield Case(_dropout, (4, 6, 40), dtype, mask=broadcast)
            yield Case(_dropout, (4, 6, 40), dtype, mask=(), bias=broadcast, is_training=False)
        # Enough rows that their sum is split.
        yield Case(_dropout, (5000, 24), dtype, bias=(24,))
        yield Case(_dropout, (700, 5, 9), dtype, mask=(700, 1, 9), bias=(5, 9))
        for length in (*THRESHOLDS, *CLUSTER_THRESHOLDS[:4]):
            yield Case(_dropout, (2, length), dtype, bias=(length,))
        yield Case(_dropout, (), dtype, bias=())
        for layout in ("dense", "transposed"):
            long = (2, 3, 33001)
            yield Case(_dropout, long, dtype, layout=layout, mask=long, bias=long[1:])
            yield Case(_dropout, (40, 70), dtype, layout=layout, mask=(40, 70), bias=(40, 70))
    for length in range(1, 1101):
        yield Case(_dropout, (3, length), DATA_TYPES[length % 3], mask=(length,))
    for shape in [(0, 5), (5, 0), (70000, 1, 3), (1, 70000, 3)]:
        yield Case(_dropout, shape, "bf16", mask=(1,), bias=shape[-1:])
    yield Case(_dropout, (9, 50), "f32", 0.5, bias=(50,), seed=-1, offset=2**40 + 5)


def _benchmarks() -> Iterator[Case]:
    for dtype in DATA_TYPES:
        for shape in [(8, 100), (512, 512), (16384, 23), (3000, 77), (32, 50257), (4096, 4096)]:
            yield Case(_arguments, shape, dtype)
        yield Case(_arguments, (16, 512, 512), dtype, dim=1)


def _gpu_benchmarks() -> Iterator[Case]:
    for dtype in ("f32", "bf16"):
        yield Case(_arguments, (8192, 4096), dtype)


def _causal_benchmarks() -> Iterator[Case]:
    for dtype in ("f32", "bf16"):
        yield Case(_arguments, (8, 1024, 1024), dtype)


def _dropout_benchmarks() -> Iterator[Case]:
    for dtype in ("f32", "bf16"):
        yield Case(_dropout, (1024, 101, 101), dtype, 0)
        yield Case(_dropout, (1, 128, 4, 128, 128), dtype, 0, bias=(1, 1, 4, 128, 128))


def _draw(draw: Draw) -> Case:
    shape = draw.shape()
    layouts = (draw.layout(), "dense", "dense")
    return Case(_arguments, shape, draw.dtype(), dim=draw.axis(shape), layouts=layouts)


def _causal_draw(draw: Draw) -> Case:
    layouts = (draw.layout(0.25), "dense", "dense")
    return Case(_arguments, draw_causal_shape(draw), draw.dtype(), layouts=layouts)


def _dropout_draw(draw: Draw) -> Case:
    """With no dropout, which a peer could not repeat. Cases through autograd have it."""
    shape = draw.shape(2, 5)
    bias = {"bias": draw_addend(draw, shape)} if draw.chance(0.7) else {}
    return Case(_dropout, shape, draw.dtype(), 0, **bias)


def _bytes_moved(grad_out: Array, **_: Any) -> int:
    return 3 * grad_out.nbytes


SOFTMAX = Spec(
    "softmax_backward", _formula, _cases, _benchmarks, _gpu_benchmarks, _bytes_moved, draw=_draw
)
CAUSAL_SOFTMAX = Spec(
    "causal_softmax_backward",
    _causal_formula,
    _causal_cases,
    _causal_benchmarks,
    _causal_benchmarks,
    _bytes_moved,
    draw=_causal_draw,
)
SOFTMAX_DROPOUT = Spec(
    "softmax_dropout_backward",
    _dropout_formula,
    _dropout_cases,
    _dropout_benchmarks,
    _dropout_benchmarks,
    _bytes_moved,
    draw=_dropout_draw,
)
