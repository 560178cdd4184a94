from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from ferrule._specs.accuracy import Expected
from ferrule._specs.arena import DATA_TYPES, FLOATING_TYPES, LAYOUTS, Arena, Array, Layout, Shape
from ferrule._specs.draw import Draw
from ferrule._specs.philox import Keeps, draws, keeps
from ferrule._specs.softmax import CLUSTER_THRESHOLDS, THRESHOLDS, softmax_f64, special_rows
from ferrule._specs.spec import Arguments, Case, Spec


def _formula(
    input: Array,
    dropout_prob: float,
    is_training: bool = True,
    mask: Array | None = None,
    bias: Array | None = None,
    inplace: bool = False,
    seed: Any = 0,
    offset: Any = 0,
    keeps: Keeps = keeps,
) -> list[Expected]:
    precision = np.float64 if input.dtype == np.float64 else np.float32
    scores = input.astype(precision)
    for addend in (mask, bias):
        if addend is not None:
            scores = scores + addend.astype(precision)
    hidden = np.all(scores == -np.inf, -1 if input.ndim else None, keepdims=True)
    probabilities = np.where(hidden, 0, softmax_f64(scores, -1))
    undropped = Expected(probabilities, input if inplace else None, row_axis=-1)
    if not is_training or dropout_prob == 0:
        return [undropped]

    if dropout_prob == 1:
        dropped = Expected(np.zeros(input.shape))
    else:
        kept = keeps(input.shape, dropout_prob, np.asarray(seed).item(), np.asarray(offset).item())
        gain = 1 / (1 - dropout_prob)
        dropped = Expected(np.asarray(probabilities * kept * gain), gain=gain)
    return [dropped, undropped] if inplace else [dropped]


def _arguments(
    arena: Arena,
    shape: Shape,
    dtype: str,
    p: float = 0.1,
    mask: Shape | None = None,
    bias: Shape | None = None,
    layout: Layout = "dense",
    addends: tuple[str, Layout] | None = None,
    padding: float = -np.inf,
    **options: Any,
) -> Arguments:
    arguments = {"input": arena.normal(shape, dtype, layout), "dropout_prob": p, "seed": 2027}
    addend_type, addend_layout = addends or (dtype, "dense")
    if mask is not None:
        hidden = arena.rng.random(mask) < 0.2
        if padding != -np.inf:
            hidden[0] = True  # Uni-Fold pads whole rows with a finite number.
        arguments["mask"] = arena.place(np.where(hidden, padding, 0), addend_type, addend_layout)
    if bias is not None:
        arguments["bias"] = arena.normal(bias, addend_type, addend_layout)
    return arguments | options


def _special(arena: Arena, length: int, dtype: str, p: float) -> Arguments:
    rows = arena.place(special_rows(arena, length, dtype), dtype)
    return {"input": rows, "dropout_prob": p, "seed": 1, "inplace": True}


def _tensor_seed(arena: Arena, seed: int, offset: int) -> Arguments:
    held = {"seed": arena.place(seed, "i64"), "offset": arena.place([offset], "i64")}
    return _arguments(arena, (9, 50), "f32", 0.5) | held


def _tied_draw(arena: Arena, above: int) -> Arguments:
    """p lies at, or one step above, an element's own draw, so its lowest bit decides."""
    return _arguments(arena, (9, 50), "f32", (draws((9, 50), 2027, 0)[4, 31] + above) / 2**32)


def _unifold(n: int, heads: int) -> dict[str, Shape]:
    return {"mask": (1, n, 1, 1, n), "bias": (1, 1, heads, n, n)}


def _cases() -> Iterator[Case]:
    pair = {"mask": (2, 13, 1, 1, 13), "bias": (2, 1, 3, 13, 13)}
    for dtype in FLOATING_TYPES:
        for p, inplace in product((0, 0.1, 0.999, 1), (False, True)):
            yield Case(_arguments, (2, 13, 3, 13, 13), dtype, p, **pair, inplace=inplace)
        for addends in product(FLOATING_TYPES, LAYOUTS):
            yield Case(
                _arguments, (3, 20, 35), dtype, mask=(3, 1, 35), bias=(20, 35), addends=addends
            )
        for layout, inplace in product(LAYOUTS, (False, True)):
            yield Case(_arguments, (3, 21, 37), dtype, layout=layout, inplace=inplace)
            yield Case(_arguments, (19, 2100), dtype, bias=(2100,), layout=layout, inplace=inplace)
        for broadcast in [(), (1,), (4, 6, 1), (4, 1, 1), (6, 40), (4, 6, 40)]:
            yield Case(_arguments, (4, 6, 40), dtype, mask=broadcast)
            yield Case(_arguments, (4, 6, 40), dtype, bias=broadcast, is_training=False)
        for padding in (-3e4, -1e5, -1e9):
            addends = ("f32", "dense")
            yield Case(
                _arguments, (2, 13, 3, 13, 13), dtype, **pair, addends=addends, padding=padding
            )
        for length, p in product((1, 7, 64, 5000), (0, 0.3, 1)):
            yield Case(_special, length, dtype, p)
        for length in range(1, 18):
            shapes = {"mask": (2, 1, length), "bias": (301, length)}
            yield Case(_arguments, (2, 301, length), dtype, **shapes, inplace=length % 2 == 0)
        for length in THRESHOLDS:
            yield Case(_arguments, (3, length), dtype, mask=(length,))
        for length in CLUSTER_THRESHOLDS[:4]:
            yield Case(_arguments, (2, length), dtype, bias=(length,), inplace=True)
        yield Case(_special, 17000, dtype, 0.3)
        yield Case(_arguments, (), dtype)
    for length in range(1, 1101):
        yield Case(_arguments, (3, length), DATA_TYPES[length % 3], mask=(length,))
    for shape in [(0, 5), (5, 0), (70000, 1, 3), (1, 70000, 3)]:
        yield Case(_arguments, shape, "bf16", bias=shape[-1:])
    for seed, offset in [(0, 0), (-1, -1), (2**63 - 1, 2**40 + 5), (-(2**63), 7)]:
        yield Case(_tensor_seed, seed, offset)
        yield Case(_arguments, (9, 50), "f32", 0.5, seed=seed, offset=offset)
    yield Case(_arguments, (9, 50), "f32", 0.5, seed=2**64 - 1)
    yield Case(_tied_draw, 0)
    yield Case(_tied_draw, 1)
    yield Case(_arguments, (1, 1_100_003), "f32", bias=(1_100_003,), inplace=True)
    yield Case(_arguments, (8400, 1001), "f32", inplace=True)


def _benchmarks() -> Iterator[Case]:
    for dtype in DATA_TYPES:
        yield Case(_arguments, (8, 23, 23), dtype)
        yield Case(_arguments, (30000, 7), dtype)
        yield Case(_arguments, (16, 64, 64, 64), dtype)
        yield Case(_arguments, (256, 101, 101), dtype)
        yield Case(_arguments, (1, 96, 4, 96, 96), dtype, **_unifold(96, 4))
        yield Case(_arguments, (12, 128, 2049), dtype, mask=(2049,))
        yield Case(_arguments, (64, 61, 250), dtype, layout="padded")


def _gpu_benchmarks() -> Iterator[Case]:
    for dtype in ("f32", "bf16"):
        yield Case(_arguments, (32, 16, 256, 256), dtype)
        yield Case(_arguments, (1, 192, 4, 192, 192), dtype, **_unifold(192, 4))
    yield Case(_arguments, (2048, 101, 101), "f16", bias=(2048, 101, 101))


def draw_addend(draw: Draw, shape: Shape) -> Shape:
    return (*(draw.choice([1, length]) for length in shape[:-1]), shape[-1])


def _draw(draw: Draw) -> Case:
    shape = draw.shape(2, 5)
    addends = {name: draw_addend(draw, shape) for name in ("mask", "bias") if draw.chance(0.4)}
    p = draw.choice([0.05, 0.1, 0.25, 0.5])
    return Case(_arguments, shape, draw.dtype(), p, **addends, **draw.layouts(layout=0.25))


def _bytes_moved(input: Array, **rest: Any) -> int:
    return 2 * input.nbytes + sum(rest[name].nbytes for name in ("mask", "bias") if name in rest)


SPEC = Spec(
    "softmax_dropout", _formula, _cases, _benchmarks, _gpu_benchmarks, _bytes_moved, draw=_draw
)
