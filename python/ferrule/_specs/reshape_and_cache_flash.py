from collections.abc import Iterator
from itertools import product
from typing import Any

import ml_dtypes
import numpy as np

from ferrule._specs.accuracy import Expected
from ferrule._specs.arena import DATA_TYPES, DTYPES, LAYOUTS, Arena, Array, Shape, bits
from ferrule._specs.draw import Draw
from ferrule._specs.spec import Arguments, Case, Spec

FP8_TYPES = {"fp8": "fp8_e4m3", "fp8_e4m3": "fp8_e4m3", "fp8_e5m2": "fp8_e5m2"}
CACHE_LAYOUTS = (*LAYOUTS, "HND", "packed_blocks", "packed_heads")


def _formula(
    key: Array,
    value: Array,
    key_cache: Array,
    value_cache: Array,
    slot_mapping: Array,
    kv_cache_dtype: str = "auto",
    k_scale: Array | None = None,
    v_scale: Array | None = None,
) -> list[Expected]:
    tokens = np.flatnonzero(slot_mapping >= 0)
    blocks, offsets = np.divmod(slot_mapping[tokens], key_cache.shape[1])
    outputs = []
    for source, cache, scale in [(key, key_cache, k_scale), (value, value_cache, v_scale)]:
        stored = source[tokens]
        if kv_cache_dtype != "auto":
            fp8 = DTYPES[FP8_TYPES[kv_cache_dtype]]
            largest = float(ml_dtypes.finfo(fp8).max)
            scaled = stored.astype(np.float32) / (1 if scale is None else scale.reshape(-1, 1))
            stored = np.clip(scaled, -largest, largest).astype(fp8)
        wanted = bits(cache).copy()
        wanted[blocks, offsets] = bits(stored)
        outputs.append(Expected(wanted.view(stored.dtype), cache))
    return outputs


def blank_caches(
    arena: Arena, shape: Shape, value_dim: int, dtype: str, layout: Any
) -> list[Array]:
    """Beside the usual layouts there are "HND", and two ways to pack keys and values together."""
    blocks, block_size, heads, key_dim = shape
    match layout:
        case "HND":
            return [
                arena.blank((blocks, heads, block_size, dim), dtype).swapaxes(1, 2)
                for dim in (key_dim, value_dim)
            ]
        case "packed_blocks":
            both = arena.blank((blocks, 2, block_size, heads, max(key_dim, value_dim)), dtype)
            return [both[:, 0, ..., :key_dim], both[:, 1, ..., :value_dim]]
        case "packed_heads":
            both = arena.blank((blocks, heads, block_size, key_dim + value_dim), dtype)
            return np.split(both.swapaxes(1, 2), [key_dim], -1)
    return [arena.blank((*shape[:3], dim), dtype, layout) for dim in (key_dim, value_dim)]


def _arguments(
    arena: Arena,
    shape: Shape,
    dtype: str,
    cache: str = "dense",
    source: Any = "dense",
    fp8: str | None = None,
    typed: bool = True,
    scales: Shape | None = None,
    value_dim: int | None = None,
    block_size: int = 16,
    padded: bool = False,
    slots: Any = ("i64", "dense"),
) -> Arguments:
    tokens, heads, key_dim = shape
    value_dim = key_dim if value_dim is None else value_dim
    rows = tokens + 3 * padded
    if source == "fused":
        _, key, value = np.split(
            arena.normal((rows, 6 * heads, key_dim), dtype), [4 * heads, 5 * heads], 1
        )
    else:
        key, value = (
            arena.normal((rows, heads, dim), dtype, source) for dim in (key_dim, value_dim)
        )
    blocks = 2 * tokens // block_size + 1
    cache_type = dtype if fp8 is None else FP8_TYPES[fp8] if typed else "u8"
    key_cache, value_cache = blank_caches(
        arena, (blocks, block_size, heads, key_dim), value_dim, cache_type, cache
    )
    mapping = arena.rng.permutation(blocks * block_size)[:tokens]
    if padded:
        mapping[::3] = arena.rng.choice([-1, -7, -(2**31)], len(mapping[::3]))
    arguments = {
        "key": key,
        "value": value,
        "key_cache": key_cache,
        "value_cache": value_cache,
        "slot_mapping": arena.place(mapping, *slots),
        "kv_cache_dtype": fp8 or "auto",
    }
    if scales is not None:
        for name in ("k_scale", "v_scale"):
            arguments[name] = arena.place(arena.rng.uniform(0.01, 2, scales), "f32", "stepped")
    return arguments


def _every_value(arena: Arena, dtype: str, fp8: str | None, scales: Shape | None) -> Arguments:
    """All 16-bit patterns. In f32 they are the top bits, and `value` lies one step off each."""
    arguments = _arguments(arena, (64, 8, 128), dtype, fp8=fp8, scales=scales)
    patterns = np.arange(2**16).reshape(64, 8, 128)
    if dtype == "f32":
        bits(arguments["key"])[...] = patterns << 16
        bits(arguments["value"])[...] = (patterns << 16) + arena.rng.choice([-1, 1], patterns.shape)
    else:
        bits(arguments["key"])[...] = patterns
    return arguments


def _odd_scales(arena: Arena, fp8: str) -> Arguments:
    """Each key lies within a few steps of a tie, once it is divided by its head's scale."""
    scales = np.array([0.1, 1 / 3, 7, 1 - 2**-24, -0.7, 1e-12, 1e12, 3e-30, 1e30, 1e-40], "f4")
    arguments = _arguments(arena, (30, len(scales), 64), "f32", fp8=fp8)
    codes = arena.rng.integers(0, 0x7B, arguments["key"].shape, np.uint8)
    below, above = ((codes + step).view(DTYPES[FP8_TYPES[fp8]]).astype(float) for step in (0, 1))
    arguments["key"][...] = (below + above) / 2 * scales[:, None]
    bits(arguments["key"])[...] += arena.rng.integers(0, 3, codes.shape, np.uint32)
    bits(arguments["key"])[...] -= 1
    arguments["value"][..., :2] = [0.0, -0.0]
    return arguments | {name: arena.place(scales, "f32") for name in ("k_scale", "v_scale")}


def _cases() -> Iterator[Case]:
    for dtype, fp8 in product(DATA_TYPES, (None, "fp8", "fp8_e5m2")):
        for cache, source in product(CACHE_LAYOUTS, (*LAYOUTS, "fused")):
            yield Case(_arguments, (11, 9, 46), dtype, cache, source, fp8, padded=True)
        for scales, cache in product([(), (1,), (1, 1), (3,)], ("dense", "packed_heads")):
            yield Case(
                _arguments,
                (9, 3, 72),
                dtype,
                cache,
                fp8=fp8,
                typed=False,
                scales=scales,
                value_dim=40,
            )
        yield Case(_every_value, dtype, fp8, None)
        yield Case(_every_value, dtype, fp8, (8,))
        yield Case(_arguments, (500, 8, 128), dtype, "HND", fp8=fp8, padded=True)
    yield Case(_odd_scales, "fp8")
    yield Case(_odd_scales, "fp8_e5m2")
    for dim in range(1, 1101):
        fp8 = "fp8_e4m3" if dim % 2 else None
        yield Case(_arguments, (2, 2, dim), DATA_TYPES[dim % 3], "HND", fp8=fp8, block_size=2)
    for slots, block_size in product(product(("i32", "i64"), LAYOUTS), (1, 5)):
        yield Case(_arguments, (18, 1, 46), "bf16", slots=slots, block_size=block_size, padded=True)
    for shape in [(0, 2, 8), (3, 0, 8), (3, 2, 0), (70000, 1, 2), (1, 70000, 2)]:
        yield Case(_arguments, shape, "f16", block_size=1)
    yield Case(_arguments, (4100, 8, 129), "f32")


def _benchmarks() -> Iterator[Case]:
    for dtype in DATA_TYPES:
        yield Case(_arguments, (1, 8, 128), dtype)
        yield Case(_arguments, (64, 8, 128), dtype)
        yield Case(_arguments, (2048, 8, 128), dtype)
        yield Case(_arguments, (8192, 8, 128), dtype)
        yield Case(_arguments, (777, 3, 46), dtype)
        yield Case(_arguments, (1000, 4, 64), dtype, cache="HND", source="fused")
        yield Case(_arguments, (500, 8, 128), dtype, cache="packed_heads")
        yield Case(_arguments, (1024, 8, 128), dtype, fp8="fp8", scales=())


def _gpu_benchmarks() -> Iterator[Case]:
    yield Case(_arguments, (32, 8, 128), "bf16")
    yield Case(_arguments, (16384, 8, 128), "bf16")
    yield Case(_arguments, (8192, 8, 128), "f32", cache="HND")
    yield Case(_arguments, (16384, 8, 128), "bf16", fp8="fp8", scales=())


def draw_options(draw: Draw) -> dict[str, Any]:
    return {
        "cache": draw.choice(["dense", "dense", "HND", "HND", "packed_blocks", "packed_heads"]),
        "source": "fused" if draw.chance(0.3) else draw.layout(0.3),
        "block_size": draw.choice([1, 16, 16, 32, 128]),
    } | ({"fp8": "fp8", "scales": ()} if draw.chance(0.2) else {})


def _draw(draw: Draw) -> Case:
    heads, _, dim = draw.heads()
    shape = (max(draw.elements() // (2 * heads * dim), 1), heads, dim)
    return Case(_arguments, shape, draw.dtype(), **draw_options(draw))


def _bytes_moved(key: Array, value: Array, key_cache: Array, **_: Any) -> int:
    return (key.size + value.size) * (key.itemsize + key_cache.itemsize)


SPEC = Spec(
    "reshape_and_cache_flash",
    _formula,
    _cases,
    _benchmarks,
    _gpu_benchmarks,
    _bytes_moved,
    draw=_draw,
)
