"""The operators that stand for two others in turn."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

import ferrule
from ferrule._specs import norm, reshape_and_cache_flash
from ferrule._specs.accuracy import Expected
from ferrule._specs.arena import DATA_TYPES, FLOATING_TYPES, LAYOUTS, Arena, Array, Layout, Shape
from ferrule._specs.draw import Draw
from ferrule._specs.rotary_embedding import cos_sin_table
from ferrule._specs.spec import Arguments, Case, Spec


def _add_norm_formula(
    x: Array, residual: Array, eps: float, weight: Array | None
) -> list[Expected]:
    total = (x.astype(np.float32) + residual.astype(np.float32)).astype(x.dtype)
    return [Expected(total, residual), *norm.formula(False, total, eps, x, weight)]


def _add_norm(
    arena: Arena,
    shape: Shape,
    dtype: str,
    x: Layout = "dense",
    residual: Layout = "dense",
    weight: Any = "like_x",
    scale: float = 3,
) -> Arguments:
    return {
        "x": arena.normal(shape, dtype, x, scale),
        "residual": arena.normal(shape, dtype, residual, scale),
        "weight": weight and arena.normal(shape[-1:], dtype if weight == "like_x" else weight),
        "eps": 1e-5,
    }


def _add_norm_cases() -> Iterator[Case]:
    for dtype in DATA_TYPES:
        for x, residual in product(LAYOUTS, LAYOUTS):
            yield Case(_add_norm, (3, 11, 37), dtype, x, residual)
        for sizes, layout in product([(900, 3), (2, 9000)], ("dense", "transposed", "stepped")):
            yield Case(_add_norm, sizes, dtype, layout, layout)
        for weight in (*FLOATING_TYPES, None):
            yield Case(_add_norm, (5, 70), dtype, weight=weight)
        for shape in [(2, 70001), (3000, 24), (40,), (0, 5), (5, 0), (70000, 1, 3)]:
            yield Case(_add_norm, shape, dtype)
    for dtype, scale in product(("f32", "bf16"), (1e36, 1e-25)):
        yield Case(_add_norm, (4, 100), dtype, scale=scale)
    for length in range(1, 1101):
        yield Case(_add_norm, (3, length), DATA_TYPES[length % 3])


def _add_norm_benchmarks() -> Iterator[Case]:
    for dtype, shape in product(DATA_TYPES, [(1, 4096), (512, 576), (777, 1001), (2048, 4096)]):
        yield Case(_add_norm, shape, dtype)


def _add_norm_gpu_benchmarks() -> Iterator[Case]:
    for rows in (32, 16384):
        yield Case(_add_norm, (rows, 4096), "bf16")


def _add_norm_draw(draw: Draw) -> Case:
    return Case(_add_norm, draw.shape(1, 3), draw.dtype(), **draw.layouts(x=0.25, residual=0.1))


def _rope_formula(
    positions: Array,
    query: Array,
    key: Array,
    value: Array,
    cos_sin_cache: Array,
    is_neox: bool,
    **write: Any,
) -> list[Expected]:
    """To the bit what rotary_embedding gives, which has a formula of its own."""
    heads, dim = write["key_cache"].shape[2:]
    rotated = [query.copy(), key.copy()]
    ferrule.rotary_embedding(positions, rotated[0], rotated[1], dim, cos_sin_cache, is_neox)
    keys = rotated[1].reshape(len(key), heads, dim)
    values = value.reshape(len(value), *write["value_cache"].shape[2:])
    written = reshape_and_cache_flash.SPEC.formula(keys, values, **write)
    return [Expected(rotated[0], query), Expected(rotated[1], key), *written]


def _rope(
    arena: Arena,
    shape: Shape,
    group: int,
    dtype: str,
    is_neox: bool = True,
    width: int | None = None,
    flat: bool = False,
    **options: Any,
) -> Arguments:
    arguments = reshape_and_cache_flash._arguments(arena, shape, dtype, **options)
    tokens, heads, dim = arguments["key"].shape
    layout = options.get("source", "dense")
    arguments["query"] = arena.normal(
        (tokens, group * heads, dim), dtype, layout if layout in LAYOUTS else "padded"
    )
    if flat:
        arguments |= {
            name: arena.place(arguments[name].reshape(tokens, -1), dtype, layout)
            for name in ("query", "key", "value")
        }
    # Angles that no target rounds differently: products of 8-bit factors are exact in f32.
    table = cos_sin_table(tokens + 16, dim if width is None else width)
    if dtype == "f32":
        for name in ("query", "key"):
            arguments[name][...] = arguments[name].astype(np.float16)
    return arguments | {
        "positions": arena.place(arena.rng.integers(0, len(table), tokens), "i64"),
        "cos_sin_cache": arena.place(np.round(table * 256) / 256, dtype),
        "is_neox": is_neox,
    }


def _rope_cases() -> Iterator[Case]:
    for dtype, is_neox in product(DATA_TYPES, (True, False)):
        case = (_rope, (11, 3, 46), 2, dtype, is_neox)
        for cache, fp8 in product(reshape_and_cache_flash.CACHE_LAYOUTS, (None, "fp8", "fp8_e5m2")):
            yield Case(*case, cache=cache, fp8=fp8, scales=(3,), padded=True, source="fused")
        for source, flat in product(LAYOUTS, (False, True)):
            yield Case(*case, source=source, flat=flat, value_dim=20)
        for width in (0, 16):
            yield Case(*case, width=width)
        yield Case(_rope, (700, 4, 64), 3, dtype, is_neox, padded=True)
    for dim in range(2, 259, 2):
        yield Case(_rope, (2, 1, dim), 1, DATA_TYPES[dim % 3], flat=True)
    for shape in [(0, 2, 8), (3, 0, 8), (70000, 1, 2), (1, 70000, 2)]:
        yield Case(_rope, shape, 1, "f16", block_size=1)


def _rope_benchmarks() -> Iterator[Case]:
    for dtype, shape in product(DATA_TYPES, [(1, 8, 128), (37, 2, 64), (2048, 8, 128)]):
        yield Case(_rope, shape, 4, dtype)


def _rope_gpu_benchmarks() -> Iterator[Case]:
    for tokens in (1, 32, 256, 8192):
        yield Case(_rope, (tokens, 8, 128), 4, "bf16", cache="HND")


def _rope_draw(draw: Draw) -> Case:
    heads, group, dim = draw.heads()
    shape = (max(draw.elements() // (heads * (group + 2) * dim), 1), heads, dim)
    options = reshape_and_cache_flash.draw_options(draw)
    return Case(_rope, shape, group, draw.dtype(), is_neox=draw.chance(0.7), **options)


def _rope_bytes_moved(query: Array, key: Array, value: Array, **_: Any) -> int:
    return 2 * query.nbytes + 3 * key.nbytes + 2 * value.nbytes


SPECS = [
    Spec(
        "fused_add_rms_norm",
        _add_norm_formula,
        _add_norm_cases,
        _add_norm_benchmarks,
        _add_norm_gpu_benchmarks,
        lambda x, **_: 4 * x.nbytes,
        draw=_add_norm_draw,
        in_place=True,
    ),
    Spec(
        "rope_and_cache",
        _rope_formula,
        _rope_cases,
        _rope_benchmarks,
        _rope_gpu_benchmarks,
        _rope_bytes_moved,
        draw=_rope_draw,
        in_place=True,
    ),
]
