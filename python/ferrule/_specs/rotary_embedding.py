from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from ferrule._specs.accuracy import Expected
from ferrule._specs.arena import DATA_TYPES, FLOATING_TYPES, LAYOUTS, Arena, Array, Layout, Shape
from ferrule._specs.draw import Draw
from ferrule._specs.spec import Arguments, Case, Spec


def cos_sin_table(positions: int, width: int, base: float = 10000) -> Array:
    angles = np.outer(np.arange(positions), base ** (-np.arange(0, width, 2) / max(width, 1)))
    return np.concatenate([np.cos(angles), np.sin(angles)], -1)


def _formula(
    positions: Array,
    query: Array,
    key: Array | None,
    head_size: int,
    cos_sin_cache: Array,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> list[Expected]:
    cos, sin = np.split(cos_sin_cache[positions].astype(np.float64)[..., None, :], 2, -1)
    sin = -sin if inverse else sin
    outputs = []
    for heads in [query] if key is None else [query, key]:
        if heads.ndim == positions.ndim + 1:
            heads = heads.reshape(*positions.shape, heads.shape[-1] // head_size, head_size)
        turning = heads[..., rope_dim_offset : rope_dim_offset + cos_sin_cache.shape[1]]
        first, second = (
            np.split(turning, 2, -1) if is_neox else (turning[..., ::2], turning[..., 1::2])
        )
        a, b = first.astype(np.float64), second.astype(np.float64)
        for target, left, right in [(first, a * cos, -b * sin), (second, b * cos, a * sin)]:
            outputs.append(Expected(left + right, target, np.maximum(abs(left), abs(right))))
    return outputs


def _arguments(
    arena: Arena,
    tokens: Shape,
    heads: tuple[int, int | None],
    head_size: int,
    dtype: str,
    is_neox: bool = True,
    width: int | None = None,
    layout: Any = "dense",
    flat: bool = False,
    table: tuple[str, Layout] | None = None,
    indices: tuple[str, Layout] = ("i64", "dense"),
    **options: Any,
) -> Arguments:
    """Beside the usual layouts there are "fused", slices of one QKV, and "heads_first"."""

    def make(count: int) -> Array:
        if layout == "heads_first":
            return np.moveaxis(arena.normal((count, *tokens, head_size), dtype), 0, -2)
        last = (count * head_size,) if flat else (count, head_size)
        return arena.normal((*tokens, *last), dtype, "dense" if layout == "fused" else layout)

    query_heads, key_heads = heads
    key: Array | None
    if layout == "fused" and key_heads is not None:
        cuts = np.cumsum([query_heads, key_heads]) * (head_size if flat else 1)
        query, key, _ = np.split(make(query_heads + 2 * key_heads), cuts, len(tokens))
    else:
        query, key = make(query_heads), None if key_heads is None else make(key_heads)
    rows = min(int(np.prod(tokens)) + 16, 4096)
    angles = cos_sin_table(rows, head_size if width is None else width)
    return {
        "positions": arena.place(arena.rng.integers(0, rows, tokens), *indices),
        "query": query,
        "key": key,
        "head_size": head_size,
        "cos_sin_cache": arena.place(angles, *(table or (dtype, "dense"))),
        "is_neox": is_neox,
    } | options


def _sliced_heads(arena: Arena, dtype: str) -> Arguments:
    query = arena.normal((4, 2, 192), dtype)[..., 128:]
    return _arguments(arena, (4,), (2, 1), 64, dtype) | {"query": query}


def _special(arena: Arena, dtype: str, is_neox: bool, table: str) -> Arguments:
    arguments = _arguments(arena, (40,), (3, 1), 70, dtype, is_neox, table=(table, "dense"))
    largest, tiny = (65504, 2**-22) if dtype == "f16" else (1e38, 1e-36)
    query = arguments["query"]
    places = arena.rng.random(query.shape) < 0.3
    query[places] = arena.rng.choice([np.inf, -np.inf, np.nan, largest, tiny, 0], places.sum())
    # A NaN with every bit set, which careless rounding turns into a zero.
    arguments["cos_sin_cache"][::5, 3] = arena.blank((), table)
    return arguments


def _cases() -> Iterator[Case]:
    for dtype, is_neox in product(DATA_TYPES, (True, False)):
        style = (dtype, is_neox)
        for layout, flat, tokens in product(
            (*LAYOUTS, "fused", "heads_first"), (False, True), [(19,), (3, 18)]
        ):
            yield Case(_arguments, tokens, (19, 2), 40, *style, layout=layout, flat=flat)
        for (width, offset), inverse, key_heads in product(
            [(64, 0), (32, 0), (16, 48), (20, 7), (0, 3)], (False, True), (None, 3)
        ):
            options = {"width": width, "rope_dim_offset": offset, "inverse": inverse}
            yield Case(_arguments, (5,), (4, key_heads), 64, *style, **options)
        for table in product(FLOATING_TYPES, LAYOUTS):
            yield Case(_arguments, (7,), (2, 2), 44, *style, table=table)
        for indices in product(("i32", "i64"), LAYOUTS):
            yield Case(_arguments, (3, 5), (2, 1), 16, *style, indices=indices)
        for table_type in (dtype, "f32"):
            yield Case(_special, *style, table_type)
        yield Case(_arguments, (3,), (2, 1), 33, *style, width=32, rope_dim_offset=1)
        yield Case(_arguments, (301,), (32, 8), 128, *style, layout="fused", flat=True)
        yield Case(_arguments, (3,), (1, 1), 4100, *style, layout="stepped")
        yield Case(_sliced_heads, dtype)
    for is_neox in (True, False):  # Enough that a GPU thread takes several heads.
        yield Case(_arguments, (13001,), (37, 4), 4, "f16", is_neox)
    for width in range(2, 1101, 2):
        for is_neox in (True, False):
            yield Case(_arguments, (2,), (2, 1), width, DATA_TYPES[width % 3], is_neox)
    for tokens, heads in [
        ((0,), (2, 1)),
        ((2, 0), (2, 1)),
        ((3,), (0, 1)),
        ((3,), (2, 0)),
        ((70000,), (1, 1)),
        ((70000, 1), (1, 1)),
        ((1, 70000), (1, 1)),
        ((1,), (70000, 70000)),
    ]:
        yield Case(_arguments, tokens, heads, 4, "f16")


def _benchmarks() -> Iterator[Case]:
    for dtype in DATA_TYPES:
        yield Case(_arguments, (1,), (32, 8), 128, dtype)
        yield Case(_arguments, (37,), (14, 2), 64, dtype)
        yield Case(_arguments, (2048,), (32, 8), 128, dtype)
        yield Case(_arguments, (512,), (16, 16), 128, dtype, is_neox=False)
        yield Case(_arguments, (333,), (32, 32), 80, dtype, width=20)
        yield Case(_arguments, (700,), (28, 4), 128, dtype, layout="fused")
        yield Case(_arguments, (4, 250), (9, 3), 64, dtype, layout="heads_first")


def _gpu_benchmarks() -> Iterator[Case]:
    table = ("f32", "dense")
    yield Case(_arguments, (32,), (32, 8), 128, "bf16", table=table)
    yield Case(_arguments, (8192,), (32, 8), 128, "bf16", table=table)
    yield Case(_arguments, (8192,), (16, 16), 128, "f16", is_neox=False, table=table)
    yield Case(_arguments, (8192,), (28, 4), 128, "f32", layout="fused")


def _draw(draw: Draw) -> Case:
    heads, group, size = draw.heads()
    count = max(draw.elements() // (heads * (group + 1) * size), 1)
    batch = draw.between(1, count)
    return Case(
        _arguments,
        (batch, max(count // batch, 1)) if draw.chance(0.3) else (count,),
        (heads * group, heads),
        size,
        draw.dtype(),
        is_neox=draw.chance(0.7),
        width=size // draw.choice([1, 1, 1, 2, 4]),
        layout=draw.choice(["fused", "heads_first"]) if draw.chance(0.4) else draw.layout(0.25),
    )


def _bytes_moved(
    query: Array, key: Array | None, head_size: int, cos_sin_cache: Array, **_: Any
) -> int:
    whole = query.nbytes + (0 if key is None else key.nbytes)
    return int(2 * whole * cos_sin_cache.shape[1] // head_size)


SPEC = Spec(
    "rotary_embedding",
    _formula,
    _cases,
    _benchmarks,
    _gpu_benchmarks,
    _bytes_moved,
    draw=_draw,
    in_place=True,
)
