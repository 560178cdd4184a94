import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from ferrule._specs.accuracy import Expected
from ferrule._specs.arena import DATA_TYPES, FLOATING_TYPES, LAYOUTS, Arena, Array, Layout, Shape
from ferrule._specs.draw import Draw
from ferrule._specs.philox import philox
from ferrule._specs.spec import Arguments, Case, Spec


def probabilities(logits: Array, temperature: float, top_k: int, top_p: float) -> Array:
    """Return one row's distribution."""
    wide = logits.astype(np.float64)
    order = np.argsort(-wide, kind="stable")[
        : 1 if temperature == 0 else top_k if top_k > 0 else None
    ]
    ranked = wide[order]
    weights = np.where(ranked == ranked[0], 1, np.exp((ranked - ranked[0]) / temperature))
    if top_p < 1:
        weights[np.cumsum(weights) - weights >= top_p * weights.sum()] = 0
    result = np.zeros(len(wide))
    result[order] = weights / weights.sum()
    return result


def could_draw(
    tokens: Array, logits: Array, top_p: float, temperature: float = 1, top_k: int = 0, **_: Any
) -> bool:
    """Whether the first rows' tokens pass the filters, give or take a tie or a rounded sum."""
    for token, row in zip(tokens[:8], logits, strict=False):
        kept = probabilities(row, temperature, top_k and top_k + 1, top_p + 0.01) > 0
        if not (0 <= token < len(row) and row[token] >= row[kept].min()):
            return False
    return True


def _formula(
    logits: Array,
    out: Array | None,
    seed: Any,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    offset: Any = 0,
) -> list[Expected]:
    def of_row(setting: Any, row: int) -> Any:
        return np.ravel(setting)[row % np.size(setting)].item()

    shape = logits.shape[:-1]
    tokens = np.zeros((2, int(np.prod(shape))), np.int64)
    for row, index in enumerate(np.ndindex(shape)):
        counter = np.array([0 if np.size(seed) > 1 else row], np.uint64)
        point = (
            philox(of_row(seed, row) % 2**64, of_row(offset, row), counter).view("<u8")[0, 0]
            / 2**64
        )
        shares = probabilities(
            logits[index], *(of_row(s, row) for s in (temperature, top_k, top_p))
        )
        # f32 weights may put a point this near a boundary on either side of it.
        near = np.clip([point - 2e-7, point + 2e-7], 1e-12, 1 - 1e-12)
        tokens[:, row] = np.searchsorted(np.cumsum(shares), near)
    return [Expected(tokens[0].reshape(shape), out, up_to=tokens[1].reshape(shape))]


def _arguments(
    arena: Arena,
    shape: Shape,
    dtype: str,
    logits: Layout = "dense",
    out: Any = "dense",
    **settings: Any,
) -> Arguments:
    return {
        "logits": arena.normal(shape, dtype, logits),
        "out": arena.output(shape[:-1], "i64", out),
        "seed": int(arena.rng.integers(2**63)),
    } | settings


def _each_row(arena: Arena, rows: Shape, real: str, integer: str, layout: Layout) -> Arguments:
    def choose(values: Any, dtype: str) -> Array:
        return arena.place(arena.rng.choice(values, rows), dtype, layout)

    return _arguments(arena, (4, 10, 700), "f32") | {
        "temperature": choose([0, 0.5, 1, 3], real),
        "top_k": choose([-1, 0, 1, 2, 50, 700, 9999], integer),
        "top_p": choose([0.01, 0.5, 0.875, 1], real),
        "seed": choose(np.arange(-500, 500), integer),
        "offset": choose(np.arange(1000), integer),
    }


def _odd_rows(arena: Arena, kind: str, dtype: str, **settings: Any) -> Arguments:
    arguments = _arguments(arena, (30, 3001), dtype, **settings)
    logits = arguments["logits"]
    few = arena.rng.random(logits.shape) < 0.002
    few[:, arena.rng.integers(3001)] = True
    match kind:
        case "ties":
            logits[...] = np.round(logits.astype(np.float32) / 4)
        case "equal":
            logits[...] = -3e4
        case "masked":
            logits[~few] = -np.inf
        case "infinite":
            logits[few] = np.inf
        case "sorted":
            logits[...] = np.sort(logits.astype(np.float32))
    return arguments


_FILTERS: list[dict[str, Any]] = [
    {},
    {"temperature": 0.0},
    {"top_k": 1},
    {"top_k": 7, "temperature": 2.0},
    {"top_k": 500, "temperature": 50.0},
    {"top_p": 0.9},
    {"top_p": 1e-9},
    {"top_k": 50, "top_p": 0.81, "temperature": 0.7, "offset": 2**40},
]


def _cases() -> Iterator[Case]:
    for dtype, settings in product(DATA_TYPES, _FILTERS):
        for kind in ("ties", "equal", "masked", "infinite", "sorted"):
            yield Case(_odd_rows, kind, dtype, **settings)
        for logits, out in zip(LAYOUTS, (*LAYOUTS[1:], "new"), strict=True):
            yield Case(_arguments, (2, 5, 1000), dtype, logits, out, **settings)
        yield Case(_arguments, (3, 150001), dtype, **settings)
    for temperature in (1e-300, 1e-6, 1e300):
        yield Case(_arguments, (20, 300), "f32", temperature=temperature, top_k=40)
    for real, integer, layout in product(FLOATING_TYPES, ("i32", "i64"), LAYOUTS):
        yield Case(_each_row, (4, 10), real, integer, layout)
    for rows in [(), (1,), (1, 1)]:
        yield Case(_each_row, rows, "f32", "i64", "dense")
    for size in range(1, 1101):
        yield Case(_arguments, (2, size), DATA_TYPES[size % 3], **_FILTERS[size % len(_FILTERS)])
    for shape in [(0, 5), (5,), (3000, 2)]:
        yield Case(_arguments, shape, "bf16", out="new")


def _benchmarks() -> Iterator[Case]:
    for dtype, shape in product(("f32", "bf16"), [(1, 150000), (16, 150000), (4, 32000)]):
        yield Case(_arguments, shape, dtype, temperature=0.8, top_k=50, top_p=0.9)
        yield Case(_arguments, shape, dtype, top_p=0.95)


def _gpu_benchmarks() -> Iterator[Case]:
    for rows in (1, 64):
        yield Case(_arguments, (rows, 128256), "f32", temperature=0.8, top_k=50, top_p=0.9)
        yield Case(_arguments, (rows, 128256), "f32", top_p=0.95)
    yield Case(_arguments, (256, 151936), "bf16", top_k=20, top_p=0.8)


def _draw(draw: Draw) -> Case:
    elements = draw.elements()
    rows = draw.between(1, min(math.sqrt(elements), 256))
    settings = draw.choice([{"temperature": 0.0}, {}, *[{"top_p": draw.randint(50, 99) / 100}] * 2])
    if "temperature" not in settings and draw.chance(0.5):
        settings |= {"top_k": draw.between(2, 1000), "temperature": 0.8}
    shape = (rows, max(min(elements // rows, 2**18), 1))
    return Case(_arguments, shape, draw.dtype(), **settings, **draw.layouts(logits=0.2))


def _bytes_moved(logits: Array, **_: Any) -> int:
    return logits.nbytes


SPEC = Spec(
    "sample",
    _formula,
    _cases,
    _benchmarks,
    _gpu_benchmarks,
    _bytes_moved,
    draw=_draw,
    multiply_adds=lambda **_: 0,
)
