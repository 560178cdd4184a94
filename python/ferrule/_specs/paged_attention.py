from collections.abc import Iterator
from itertools import product
from typing import Any, Literal

import numpy as np

from ferrule._specs.accuracy import Expected
from ferrule._specs.arena import DATA_TYPES, DTYPES, LAYOUTS, Arena, Array, Layout, Shape, bits
from ferrule._specs.draw import Draw
from ferrule._specs.reshape_and_cache_flash import CACHE_LAYOUTS, FP8_TYPES, blank_caches
from ferrule._specs.spec import Arguments, Case, Spec


def _seen(tokens: int, length: int, causal: bool, window: int | None) -> tuple[Array, Array]:
    """Return each key's distance from each query, and whether that query sees it."""
    distance = np.arange(length) - np.arange(length - tokens, length)[:, None]
    return distance, (distance <= (0 if causal else length + tokens)) & (
        distance > -(window or np.inf)
    )


def _sequences(seq_lens: Array, cu_seqlens_q: Array | None) -> Iterator[tuple[int, slice, int]]:
    starts = np.arange(len(seq_lens) + 1) if cu_seqlens_q is None else cu_seqlens_q
    for index, length in enumerate(seq_lens.tolist()):
        yield index, slice(int(starts[index]), int(starts[index + 1])), length


def _formula(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    block_table: Array,
    seq_lens: Array,
    out: Array | None,
    cu_seqlens_q: Array | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    kv_cache_dtype: str = "auto",
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    return_lse: bool = False,
) -> list[Expected]:
    def read(cache: Array, scales: Array | None, sequence: int, keys: Array, head: int) -> Array:
        pages, offsets = np.divmod(keys, cache.shape[1])
        rows = cache[block_table[sequence, pages], offsets, head]
        if kv_cache_dtype != "auto":
            rows = rows.view(DTYPES[FP8_TYPES[kv_cache_dtype]])
        gain = 1 if scales is None else float(scales.flat[head % scales.size])
        return np.asarray(rows.astype(np.float64) * gain)

    heads, kv_heads = query.shape[1], key_cache.shape[2]
    result, size = (np.zeros((*query.shape[:2], value_cache.shape[3])) for _ in range(2))
    lse = np.full(query.shape[:2], -np.inf)
    for (index, tokens, length), kv_head in product(
        _sequences(seq_lens, cu_seqlens_q), range(kv_heads if heads else 0)
    ):
        distance, seen = _seen(tokens.stop - tokens.start, length, causal, window)
        keys = np.flatnonzero(seen.any(0))
        k, v = (
            read(key_cache, k_scale, index, keys, kv_head),
            read(value_cache, v_scale, index, keys, kv_head),
        )
        group = slice(kv_head * heads // kv_heads, (kv_head + 1) * heads // kv_heads)
        distance, seen = distance[:, keys], seen[:, keys]
        scores = query[tokens, group].swapaxes(0, 1).astype(np.float64) @ k.T
        scores *= query.shape[2] ** -0.5 if scale is None else scale
        if softcap:
            scores = softcap * np.tanh(scores / softcap)
        if alibi_slopes is not None:
            scores += alibi_slopes[group, None, None] * distance
        scores = np.where(seen, scores, -np.inf)
        largest = np.where(
            seen.any(-1, keepdims=True), scores.max(-1, keepdims=True, initial=-np.inf), 0
        )
        weights = np.exp(scores - largest)
        total = weights.sum(-1, keepdims=True)
        weights /= np.where(total == 0, 1, total)
        spoiled = seen @ np.isnan(v)
        v = np.nan_to_num(v)
        own = np.where(spoiled, np.nan, weights @ v)
        # Terms cancel, and their errors add up at random. In bf16 each weight may be rounded, which
        # costs up to a unit in the last place of the terms, beside the result's own half unit.
        terms = np.fmin(weights @ abs(v), 4 * np.sqrt(weights**2 @ v**2))
        terms *= 2 if query.dtype == DTYPES["bf16"] else 1
        result[tokens, group], size[tokens, group] = (
            own.swapaxes(0, 1),
            np.fmax(abs(own), terms).swapaxes(0, 1),
        )
        lse[tokens, group] = (largest + np.log(total))[..., 0].T
    outputs = [
        Expected(result, out, size),
        Expected(lse, None, np.fmax(abs(np.nan_to_num(lse, neginf=0)), 1)),
    ]
    return outputs[: 1 + return_lse]


def _arguments(
    arena: Arena,
    tokens: Shape | int,
    lengths: Shape,
    heads: tuple[int, int],
    dim: int,
    dtype: str,
    cache: str = "dense",
    query: Layout = "dense",
    out: Any = "dense",
    block_size: int = 16,
    value_dim: int | None = None,
    fp8: str | None = None,
    typed: bool = True,
    scales: Shape | None = None,
    alibi: bool = False,
    padding: int = 0,
    indices: tuple[str, Layout] = ("i32", "dense"),
    **options: Any,
) -> Arguments:
    """`tokens` has each sequence's queries or, for one each, how often the lengths repeat.

    What no query sees is NaN in the caches, and out of range in the table.
    """
    if isinstance(tokens, int):
        lengths *= tokens
    counts = [1] * len(lengths) if isinstance(tokens, int) else list(tokens)
    value_dim = value_dim or dim
    pages = [-(-length // block_size) for length in lengths]
    stored = dtype if fp8 is None else FP8_TYPES[fp8]
    shape = (sum(pages) + 1, block_size, heads[1], dim)
    caches = blank_caches(arena, shape, value_dim, stored if typed else "u8", cache)
    table = arena.rng.choice([-1, 2**31 - 1], (len(lengths), max(pages, default=0) + 1))
    free = np.split(arena.rng.permutation(shape[0]), np.cumsum(pages))
    for row, blocks, count, length in zip(table, free, counts, lengths, strict=False):
        keys = np.flatnonzero(
            _seen(count, length, options.get("causal", True), options.get("window"))[1].any(0)
        )
        page, offset = np.divmod(keys, block_size)
        row[page] = blocks[page]
        for side in caches:
            values = arena.rng.standard_normal((len(keys), *side.shape[2:]), np.float32)
            bits(side)[row[page], offset] = bits(values.astype(DTYPES[stored]))
    rows = (sum(counts) + padding, heads[0])
    arguments: Arguments = {
        "query": arena.normal((*rows, dim), dtype, query, scale=1),
        "key_cache": caches[0],
        "value_cache": caches[1],
        "block_table": arena.place(table, *indices),
        "seq_lens": arena.place(np.array(lengths, int), *indices),
        "out": arena.output((*rows, value_dim), dtype, out),
    }
    if not isinstance(tokens, int):
        arguments["cu_seqlens_q"] = arena.place(np.cumsum([0, *counts]), *indices)
    if fp8 is not None:
        arguments["kv_cache_dtype"] = fp8
    if scales is not None:
        arguments |= {
            name: arena.place(arena.rng.uniform(0.2, 1.5, scales), "f32", "stepped")
            for name in ("k_scale", "v_scale")
        }
    if alibi:
        arguments["alibi_slopes"] = arena.place(
            2 ** -np.linspace(1, 8, heads[0]), "f32", "reversed"
        )
    return arguments | options


def _every_code(arena: Arena, dtype: str, fp8: str) -> Arguments:
    """With one key, the result is the value: here every finite fp8 value, and NaN."""
    arguments = _arguments(arena, 1, (1,), (1, 1), 8, dtype, value_dim=256, fp8=fp8)
    codes = np.arange(256, dtype=np.uint8)
    codes[np.isinf(codes.view(DTYPES[FP8_TYPES[fp8]]))] = 0
    bits(arguments["value_cache"])[arguments["block_table"][0, 0], 0, 0] = codes
    return arguments


def _hidden_nan(arena: Arena, tokens: int, length: int, dtype: str, side: str) -> Arguments:
    """A NaN reaches only the tokens that see it."""
    arguments = _arguments(arena, (tokens,), (length,), (2, 1), 32, dtype, block_size=1)
    arguments[side][arguments["block_table"][0, length - 2], 0, 0, 5] = np.nan
    return arguments


def _one_large_score(arena: Arena, tokens: int, dtype: str, key: int) -> Arguments:
    """All other scores are far below what stands in for -inf in some kernels."""
    arguments = _arguments(
        arena, (tokens,), (3000,), (1, 1), 16, dtype, block_size=1, scale=1e4, causal=False
    )
    arguments["query"][...] = 1
    arguments["key_cache"][arguments["block_table"][0, :-1]] = -2
    arguments["key_cache"][arguments["block_table"][0, key]] = -1
    return arguments


# Decode, a few tokens, chunked prefill, an idle sequence, prefill, more queries than keys, no keys.
_MIXED = ((1, 3, 21, 0, 40, 9, 1), (77, 130, 200, 5, 40, 4, 0))


def _cases() -> Iterator[Case]:
    for dtype in DATA_TYPES:
        mixed = (_arguments, *_MIXED, (6, 2), 40, dtype)
        for cache, fp8 in product(CACHE_LAYOUTS, (None, "fp8", "fp8_e5m2")):
            yield Case(*mixed, cache, fp8=fp8)
            yield Case(
                _arguments, (1, 20), (50, 99), (4, 2), 64, dtype, cache, fp8=fp8, value_dim=32
            )
        for query, out in product(LAYOUTS, (*LAYOUTS, "new")):
            yield Case(_arguments, (1, 20), (7, 33), (4, 2), 24, dtype, query=query, out=out)
        for causal, window, softcap, alibi in product(
            (True, False), (None, 1, 19, 100), (None, 1.5), (False, True)
        ):
            options: Any = {"causal": causal, "window": window, "softcap": softcap, "alibi": alibi}
            yield Case(*mixed, padding=2, return_lse=True, **options)
        for scale in (0.0, -0.2, 0.05):
            yield Case(*mixed, scale=scale, softcap=50.0)
            yield Case(*mixed, scale=scale)
        for scales in [(), (1,), (2,)]:
            yield Case(*mixed, fp8="fp8_e4m3", typed=False, scales=scales)
        for block_size in (1, 5, 64, 1000):
            yield Case(*mixed, block_size=block_size)
        for group in (*range(1, 15), 71, 300):
            yield Case(_arguments, 1, (1, 33, 700), (2 * group, 2), 64, dtype, alibi=True)
        for window in (None, 2100):  # Keys are split, and rows too.
            yield Case(
                _arguments,
                (1, 2, 30),
                (5000, 1100, 4000),
                (4, 1),
                96,
                dtype,
                window=window,
                return_lse=True,
                out="new",
            )
        yield Case(_arguments, (301, 1), (420, 900), (9, 3), 64, dtype)
        yield Case(_arguments, (259,), (259,), (2, 2), 256, dtype, window=150)
        yield Case(_arguments, 1, (300,), (40, 40), 128, dtype, "HND")
        yield Case(_arguments, (1, 17), (40, 90), (2, 1), 192, dtype, value_dim=128)
        for fp8 in ("fp8", "fp8_e5m2"):
            yield Case(_every_code, dtype, fp8)
        for (tokens, length), side in product(
            [(4, 9), (50, 70), (5, 1500)], ("key_cache", "value_cache")
        ):
            yield Case(_hidden_nan, tokens, length, dtype, side)
        for tokens, key in product((1, 20), (0, 1234, 2999)):
            yield Case(_one_large_score, tokens, dtype, key)
    for indices in product(("i32", "i64"), LAYOUTS):
        yield Case(_arguments, *_MIXED, (2, 1), 8, "f16", indices=indices)
    for size in range(1, 257):
        dtype = DATA_TYPES[size % 3]
        yield Case(_arguments, (1, 13), (20, 20), (2, 1), size, dtype, value_dim=257 - size)
        yield Case(_arguments, (1, size), (size, size + size % 7), (1, 1), 16, dtype)
    yield Case(_arguments, 101, (3, 0, 20), (2, 1), 8, "bf16")  # More sequences than a block plans.
    yield Case(_arguments, (0, 1, 9) * 90, (5, 2, 11) * 90, (2, 1), 8, "f16", padding=1)
    for dim, fp8 in product((128, 256), ("fp8", "fp8_e5m2")):
        yield Case(_arguments, (1, 20), (300, 70), (2, 1), dim, "bf16", fp8=fp8, scales=())
    yield Case(_arguments, 0, (5,), (2, 1), 8, "f32")
    yield Case(_arguments, (), (), (2, 1), 8, "f32", padding=3, return_lse=True)
    yield Case(_arguments, 1, (5,), (0, 1), 8, "f32")
    yield Case(_arguments, 1, (70000,), (1, 1), 4, "bf16", block_size=1)
    yield Case(_arguments, 1, (2,), (70000, 1), 4, "bf16")


def _benchmarks() -> Iterator[Case]:
    for dtype in DATA_TYPES:
        for batch, length in [(1, 128), (1, 32768), (8, 4096), (32, 500)]:
            yield Case(_arguments, batch, (length,), (32, 8), 128, dtype)
        yield Case(_arguments, 1, (4097,), (9, 3), 64, dtype)
        yield Case(_arguments, 4, (1500,), (16, 16), 96, dtype, cache="HND")
        yield Case(_arguments, (1024,), (1024,), (32, 8), 128, dtype)
        yield Case(_arguments, (512,), (512,), (9, 3), 64, dtype)
        yield Case(_arguments, (77,) * 4, (77,) * 4, (12, 12), 64, dtype)
        yield Case(_arguments, (200,), (3000,), (14, 2), 64, dtype)
    yield Case(_arguments, 8, (4096,), (32, 8), 128, "bf16", fp8="fp8")


def _full(
    arena: Arena,
    kind: Literal["decode", "prefill"],
    sequences: Shape,
    heads: tuple[int, int],
    dim: int,
    dtype: str,
    cache: Literal["NHD", "HND"] = "NHD",
    fp8: str | None = None,
) -> Arguments:
    """`sequences` is their number and length. Every page is filled, which is quick to build."""
    batch, length = sequences
    pages, tokens = -(-length // 16), batch * (length if kind == "prefill" else 1)
    shape = (batch * pages, *((heads[1], 16) if cache == "HND" else (16, heads[1])), dim)
    arguments: Arguments = {
        "query": arena.normal((tokens, heads[0], dim), dtype, scale=1),
        "block_table": arena.place(arena.rng.permutation(shape[0]).reshape(batch, -1), "i32"),
        "seq_lens": arena.place([length] * batch, "i32"),
        "out": arena.blank((tokens, heads[0], dim), dtype),
    }
    for name in ("key_cache", "value_cache"):
        values = arena.normal(shape, FP8_TYPES[fp8] if fp8 else dtype, scale=1)
        arguments[name] = values.swapaxes(1, 2) if cache == "HND" else values
    if kind == "prefill":
        arguments["cu_seqlens_q"] = arena.place(np.arange(batch + 1) * length, "i32")
    return arguments | ({"kv_cache_dtype": fp8} if fp8 else {})


def _gpu_benchmarks() -> Iterator[Case]:
    yield Case(_full, "decode", (32, 4096), (32, 8), 128, "bf16")
    yield Case(_full, "decode", (1, 65536), (32, 8), 128, "bf16", "HND")
    yield Case(_full, "decode", (256, 1000), (28, 4), 128, "f16", "HND")
    yield Case(_full, "decode", (16, 2048), (32, 32), 64, "f16")
    yield Case(_full, "decode", (32, 4096), (32, 8), 128, "bf16", fp8="fp8")
    yield Case(_full, "decode", (8, 512), (32, 8), 128, "bf16")
    yield Case(_full, "prefill", (1, 4096), (32, 8), 128, "bf16")
    yield Case(_full, "prefill", (8, 1024), (32, 8), 128, "bf16", "HND")
    yield Case(_full, "prefill", (4, 2048), (16, 16), 64, "f16")


def _draw(draw: Draw) -> Case:
    heads, group, dim = draw.heads()
    keys = max(draw.elements() // (2 * heads * dim), 1)
    batch = draw.between(1, min(keys, 32))
    longest = max(keys // batch, 1)
    most_tokens = min(2 * 10**7 // (keys * heads * group), 2048)  # So that f64 can check it.

    def sequence(kind: str, length: int) -> tuple[int, int]:
        whole = max(min(length, most_tokens), 1)
        return {"decode": 1, "prefill": whole, "chunk": draw.between(1, whole)}[kind], length

    kinds = ["decode", "decode", "prefill", "chunk"]
    if draw.chance(0.5):
        sequences = [sequence(draw.choice(kinds), longest)] * batch
    else:
        kinds = kinds[:1] if draw.chance(0.5) else kinds
        sequences = [sequence(draw.choice(kinds), draw.randint(1, longest)) for _ in range(batch)]
    tokens, lengths = zip(*sequences, strict=True)
    return Case(
        _arguments,
        1 if max(tokens) == 1 else tokens,
        lengths,
        (heads * group, heads),
        dim,
        draw.dtype(),
        draw.choice(["dense", "dense", "HND", "packed_blocks"]),
        block_size=draw.choice([16, 16, 32, 128]),
    )


def _bytes_moved(key_cache: Array, value_cache: Array, seq_lens: Array, **_: Any) -> int:
    return int(seq_lens.sum() * (key_cache[0, 0].nbytes + value_cache[0, 0].nbytes))


def _multiply_adds(
    query: Array, value_cache: Array, seq_lens: Array, cu_seqlens_q: Array | None = None, **_: Any
) -> int:
    sequences = _sequences(seq_lens, cu_seqlens_q)
    pairs = sum(
        _seen(own.stop - own.start, length, True, None)[1].sum() for _, own, length in sequences
    )
    return int(pairs * query.shape[1] * (query.shape[2] + value_cache.shape[3]))


SPEC = Spec(
    "paged_attention",
    _formula,
    _cases,
    _benchmarks,
    _gpu_benchmarks,
    _bytes_moved,
    draw=_draw,
    multiply_adds=_multiply_adds,
)
