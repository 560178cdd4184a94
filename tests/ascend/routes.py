"""A case for each route through the back end, and its launches. docs/backends.md has the same."""

from ferrule._specs import SPECS, norm, softmax, softmax_backward, softmax_dropout
from ferrule._specs import reshape_and_cache_flash as cache
from ferrule._specs import rotary_embedding as rotary
from ferrule._specs.spec import Case


def routes(tokens):
    """Return each route's spec, case and launches."""
    rows, square = (tokens, 2, 12), (tokens, 2, 3, 4)
    addends = {"mask": (tokens, 1, 1, 4), "bias": (3, 4)}

    def turn(dtype, key_heads=2, **options):
        return Case(rotary._arguments, (tokens,), (4, key_heads), 16, dtype, **options)

    def write(dtype, **options):
        return Case(cache._arguments, (tokens, 2, 8), dtype, block_size=2, **options)

    table = [
        ("softmax", Case(softmax._arguments, rows, "bf16"), 1),
        ("softmax", Case(softmax._arguments, square, "f32", 1), 1),
        ("softmax", Case(softmax._arguments, rows, "f16", out="in_place"), 2),
        ("causal_softmax", Case(softmax._arguments, square, "bf16"), 6),
        ("softmax_dropout", Case(softmax_dropout._arguments, square, "bf16", 0), 4),
        ("softmax_dropout", Case(softmax_dropout._arguments, square, "bf16", **addends), 13),
        ("softmax_backward", Case(softmax_backward._arguments, rows, "bf16"), 1),
        ("causal_softmax_backward", Case(softmax_backward._arguments, square, "bf16"), 8),
        (
            "softmax_dropout_backward",
            Case(softmax_backward._dropout, square, "bf16", **addends),
            12,
        ),
        ("rotary_embedding", turn("bf16"), 14),
        ("rotary_embedding", turn("bf16", None), 10),
        (
            "rotary_embedding",
            turn("f16", is_neox=False, width=8, rope_dim_offset=4, inverse=True),
            15,
        ),
        ("reshape_and_cache_flash", write("bf16"), 6),
        ("reshape_and_cache_flash", write("f32", value_dim=4), 6),
        ("reshape_and_cache_flash", write("f32", cache="HND"), 12),
        ("reshape_and_cache_flash", write("f16", cache="packed_blocks"), 12),
        ("reshape_and_cache_flash", write("f32", cache="stepped"), 10),
        ("reshape_and_cache_flash", write("f16", cache="packed_heads", value_dim=4), 21),
    ]
    for name, launches in [
        ("rms_norm", {"f16": 1, "bf16": 6}),
        ("layer_norm", {"f16": 1, "bf16": 11}),
        ("rms_norm_backward", {"bf16": 19}),
        ("layer_norm_backward", {"bf16": 23}),
    ]:
        table += [(name, Case(norm._arguments, name, rows, t), n) for t, n in launches.items()]
    return [(SPECS[name], case, launches) for name, case, launches in table]


OPERATORS = sorted({spec.name for spec, _, _ in routes(1)})
