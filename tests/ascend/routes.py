"""A case for each route through the back end. Its launches are read from docs/ascend.md."""

import re
from pathlib import Path

from ferrule._specs import (
    SPECS,
    activation,
    fused,
    linear,
    log_softmax,
    norm,
    paged_attention,
    sample,
    softmax,
    softmax_backward,
    softmax_dropout,
)
from ferrule._specs import reshape_and_cache_flash as cache
from ferrule._specs import rotary_embedding as rotary
from ferrule._specs.spec import Case

PAGE = (Path(__file__).parents[2] / "docs/ascend.md").read_text()
ROWS = re.findall(r"^\| `(\w+)` \| ([^|]+) \| [^|]+ \| (\d+) \|$", PAGE, re.MULTILINE)
LAUNCHES = {(name, when): int(count) for name, when, count in ROWS}


def more_tokens_than_slots(arena, tokens, layout):
    arguments = cache._arguments(arena, (4 + tokens, 2, 4), "f16", layout, block_size=2)
    slots = arguments["slot_mapping"]
    slots[:] = -1
    slots[[0, 2, -1]] = 3, 0, 2
    return arguments | {name: arguments[name][:2] for name in ("key_cache", "value_cache")}


def tensor_seed(arena, tokens, **settings):
    arguments = sample._arguments(arena, (tokens, 9), "bf16", **settings)
    return arguments | {"seed": arena.place(arguments["seed"], "i64")}


def inference_cases(tokens):
    def each(recipe, groups, **options):
        return {
            group: [Case(*recipe, dtype, **options) for dtype in group.split(", ")]
            for group in groups
        }

    def gate(name, *groups):
        recipe = (activation._arguments, name, (tokens, 2, 5))
        plain = each(recipe, groups)
        if name == "silu_and_mul":
            return plain
        tanh = each(recipe, groups, approximate="tanh")
        return plain | {f"tanh; {group}": own for group, own in tanh.items()}

    def attend(counts, dtype, **options):
        repeats = -(-tokens // 16)  # A few hundred sequences, at most.
        sizes = (counts * repeats, (9,) * len(counts) * repeats, (2, 1), 16, dtype)
        return Case(paged_attention._arguments, *sizes, indices=("i64", "dense"), **options)

    def choose(**settings):
        return Case(sample._arguments, (tokens, 9), "bf16", **settings)

    product = (linear._arguments, (tokens,), 5, 3, "bf16")
    return {
        "fused_add_rms_norm": each((fused._add_norm, (tokens, 12)), ["f16", "f32, bf16"]),
        "silu_and_mul": gate("silu_and_mul", "f16", "f32, bf16"),
        "gelu_and_mul": gate("gelu_and_mul", "f16", "f32, bf16"),
        "gelu": gate("gelu", "f16", "bf16"),
        "linear": {
            "Any": [
                Case(*product),
                Case(*product, weight="transposed", bias=("bf16", "dense")),
                Case(linear._arguments, (1,), tokens % 7, 2049, "f32"),
            ]
        },
        "rope_and_cache": {"Dense caches, 16-bit": [Case(fused._rope, (tokens, 1, 8), 2, "bf16")]},
        "paged_attention": {
            "In place": [attend((1,), "bf16"), attend((1,), "bf16", cache="HND")],
            "Gathered, one token a sequence": [
                attend((1,), "bf16", window=4),
                attend((1,), "bf16", block_size=2),
            ],
            "Gathered": [attend((8, 8, 1), "bf16"), attend((8, 8), "bf16", window=3)],
            "Decoding sequences, then others": [attend((1, 8, 8), "bf16")],
            "Composed": [attend((1, 8, 8), "f32"), attend((1,), "f16", window=3)],
            "Composed, with softcap, ALiBi and LSE": [
                attend((8, 8), "bf16", softcap=2.0, alibi=True, return_lse=True)
            ],
            "Composed, fp8": [attend((8, 8), "bf16", fp8="fp8")],
        },
        "sample": {
            "Temperature 0": [choose(temperature=0.0), choose(top_k=1)],
            "A temperature": [choose(temperature=0.7)],
            "Top-k and top-p": [choose(top_k=5, top_p=0.9)],
            "A temperature, and the seed in a tensor": [Case(tensor_seed, tokens)],
        },
    }


def cases(tokens):
    rows, square = (tokens, 2, 12), (tokens, 2, 3, 4)
    addends = {"mask": (tokens, 1, 1, 4), "bias": (3, 4)}

    def turn(dtype, key_heads=2, **options):
        return Case(rotary._arguments, (tokens,), (4, key_heads), 16, dtype, **options)

    def write(dtype, **options):
        return Case(cache._arguments, (tokens, 2, 8), dtype, block_size=2, **options)

    def norms(name, *groups):
        return {
            group: [Case(norm._arguments, name, rows, dtype) for dtype in group.split(", ")]
            for group in groups
        }

    return {
        "softmax": {
            "Any axis": [
                Case(softmax._arguments, rows, "bf16"),
                Case(softmax._arguments, square, "f32", 1),
            ],
            "In place": [Case(softmax._arguments, rows, "f16", out="in_place")],
        },
        "softmax_backward": {"Any axis": [Case(softmax_backward._arguments, rows, "bf16")]},
        "log_softmax": {"Any axis": [Case(softmax._arguments, square, "f32", 1)]},
        "log_softmax_backward": {
            "Any axis": [log_softmax.backward_case(Case(softmax_backward._arguments, rows, "bf16"))]
        },
        "causal_softmax": {"Any": [Case(softmax._arguments, square, "bf16")]},
        "causal_softmax_backward": {"Any": [Case(softmax_backward._arguments, square, "bf16")]},
        "softmax_dropout": {
            "No mask, bias or dropout": [Case(softmax_dropout._arguments, square, "bf16", 0)],
            "All three, 16-bit": [Case(softmax_dropout._arguments, square, "bf16", **addends)],
        },
        "softmax_dropout_backward": {
            "All three, 16-bit": [Case(softmax_backward._dropout, square, "bf16", **addends)]
        },
        "rms_norm": norms("rms_norm", "f16", "f32, bf16"),
        "layer_norm": norms("layer_norm", "f16", "f32", "bf16"),
        "rms_norm_backward": norms("rms_norm_backward", "bf16"),
        "layer_norm_backward": norms("layer_norm_backward", "bf16"),
        "rotary_embedding": {
            "Query and key, 16-bit": [turn("bf16"), turn("f16", is_neox=False, width=8)],
            "Query alone, 16-bit": [turn("bf16", None)],
            "Query and key, 16-bit, inverse": [
                turn("f16", width=8, rope_dim_offset=4, inverse=True)
            ],
        },
        "reshape_and_cache_flash": {
            "Dense caches, any type": [write("bf16"), write("f32", value_dim=4)],
            "Dense caches, fp8": [write("bf16", fp8="fp8")],
            "One stride within a slot": [write("f32", cache="stepped")],
            "HND, or blocks of K and V in turn": [
                write("f32", cache="HND"),
                write("f16", cache="packed_blocks"),
            ],
            "K and V of two sizes packed in each head": [
                write("f16", cache="packed_heads", value_dim=4)
            ],
            "Dense, with more tokens than slots": [Case(more_tokens_than_slots, tokens, "dense")],
            "HND, with more tokens than slots": [Case(more_tokens_than_slots, tokens, "HND")],
        },
    }


def routes(tokens):
    """Return the spec, a case and the launches, for each row of the page's table."""
    table = cases(tokens) | inference_cases(tokens)
    assert set(LAUNCHES) == {(name, when) for name in table for when in table[name]}
    return [
        (SPECS[name], case, launches)
        for (name, when), launches in LAUNCHES.items()
        for case in table[name][when]
    ]
