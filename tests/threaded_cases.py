"""A call for each way in which an operator shares its work among threads."""

from ferrule._specs import (
    activation,
    fused,
    linear,
    norm,
    paged_attention,
    reshape_and_cache_flash,
    rotary_embedding,
    sample,
    softmax,
    softmax_backward,
    softmax_dropout,
)
from ferrule._specs.spec import Case

THREADED_CASES = [
    ("linear", Case(linear._arguments, (5,), 1001, 900, "f32")),
    ("linear", Case(linear._arguments, (3,), 1001, 900, "f32", weight="transposed")),
    ("linear", Case(linear._arguments, (555,), 301, 900, "f32")),
    ("paged_attention", Case(paged_attention._arguments, 1, (300,), (14, 7), 64, "f32")),
    (
        "paged_attention",
        Case(paged_attention._arguments, (1, 20, 150), (3000, 2500, 170), (6, 3), 64, "f32"),
    ),
    ("sample", Case(sample._arguments, (33, 5000), "f32", top_p=0.9)),
    ("gelu", Case(activation._arguments, "gelu", (77, 1001), "f32")),
    ("fused_add_rms_norm", Case(fused._add_norm, (1001, 77), "f32")),
    ("rope_and_cache", Case(fused._rope, (333, 2, 64), 4, "f32")),
    ("softmax", Case(softmax._arguments, (1001, 77), "f32")),
    ("softmax", Case(softmax._arguments, (6, 50001), "f32")),
    ("softmax", Case(softmax._arguments, (2, 1_200_000), "bf16")),
    ("softmax", Case(softmax._arguments, (3, 301, 700), "f32", 1)),
    ("softmax", Case(softmax._arguments, (40001, 3), "f16")),
    ("causal_softmax", Case(softmax._arguments, (3, 301, 333), "f32")),
    ("causal_softmax", Case(softmax._arguments, (4, 40000), "f32")),
    ("softmax_dropout", Case(softmax_dropout._arguments, (7, 99, 301), "f32", bias=(99, 301))),
    ("softmax_dropout", Case(softmax_dropout._arguments, (2, 70001), "f32", inplace=True)),
    ("softmax_backward", Case(softmax_backward._arguments, (301, 2700), "f32", 0)),
    (
        "softmax_dropout_backward",
        Case(softmax_backward._dropout, (70, 9, 301), "f32", mask=(301,), bias=(9, 301)),
    ),
    ("softmax_backward", Case(softmax_backward._arguments, (1, 170001), "f32")),
    ("layer_norm", Case(norm._arguments, "layer_norm", (20001, 2), "f32")),
    ("layer_norm_backward", Case(norm._arguments, "layer_norm_backward", (40001, 2), "f32")),
    ("layer_norm_backward", Case(norm._arguments, "layer_norm_backward", (3, 50001), "f32")),
    ("layer_norm", Case(norm._arguments, "layer_norm", (1001, 77), "f32")),
    ("layer_norm_backward", Case(norm._arguments, "layer_norm_backward", (3001, 77), "f32")),
    ("rotary_embedding", Case(rotary_embedding._arguments, (333,), (8, 2), 64, "bf16")),
    (
        "reshape_and_cache_flash",
        Case(reshape_and_cache_flash._arguments, (333, 8, 64), "f16", fp8="fp8"),
    ),
]
