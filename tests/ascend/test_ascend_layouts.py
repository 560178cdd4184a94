"""Drawn shapes and layouts. Most shuffled ones in the case list have a negative stride."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule._specs import (
    SPECS,
    activation,
    ascend,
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
from ferrule._specs.arena import DATA_TYPES
from ferrule._specs.spec import Case, verify

lengths = st.sampled_from([1, 2, 3, 8])
shapes = st.lists(lengths, min_size=2, max_size=8).map(tuple).filter(lambda s: np.prod(s) < 2000)
dtypes = st.sampled_from(DATA_TYPES)
layouts = st.sampled_from(["shuffled", "dense", "padded", "stepped", "transposed"])
outs = layouts | st.just("in_place")
operands = st.tuples(dtypes, layouts)
indices = st.tuples(st.sampled_from(["i32", "i64"]), layouts)
caches = layouts | st.sampled_from(["HND", "packed_blocks", "packed_heads"])
fp8s = st.sampled_from([None, None, "fp8", "fp8_e5m2"])


@st.composite
def attention_cases(draw, can_fuse):
    """With `can_fuse`, only those that the vendor's fused operator can serve."""
    counts = st.sampled_from([1, 1, 0, 2, 19])
    sequences = draw(st.lists(st.tuples(counts, st.integers(0, 50)), min_size=1, max_size=5))
    kv_heads, group = draw(lengths), draw(st.integers(1, 3))
    options = {
        "cache": draw(st.sampled_from(["dense", "HND"]) | caches),
        "query": draw(layouts),
        "out": draw(layouts),
        "indices": draw(indices),
        "block_size": draw(st.sampled_from([16, 32, 1, 5])),
        "padding": draw(st.integers(0, 2)),
        "causal": draw(st.sampled_from([True, True, False])),
        "window": draw(st.sampled_from([None, None, 1, 7, 30])),
        "return_lse": draw(st.booleans()),
    }
    kind = (draw(st.sampled_from([16, 48])), "bf16")
    if not can_fuse:
        kind = (draw(lengths), draw(dtypes))
        options |= {
            "value_dim": draw(lengths),
            "softcap": draw(st.sampled_from([None, 1.5])),
            "alibi": draw(st.booleans()),
            "fp8": draw(fp8s),
        }
    sizes = (*zip(*sequences, strict=True), (kv_heads * group, kv_heads))
    return Case(paged_attention._arguments, *sizes, *kind, **options)


@st.composite
def layer_cases(draw, name):
    shape, dtype = draw(shapes), draw(dtypes)
    if name == "fused_add_rms_norm":
        return Case(fused._add_norm, shape, dtype, draw(layouts), draw(layouts), draw(dtypes))
    if name == "linear":
        three = draw(st.tuples(layouts, layouts, layouts))
        sizes = (shape[:-1], draw(lengths), shape[-1])
        return Case(linear._arguments, *sizes, dtype, *three, draw(st.none() | operands))
    if name == "sample":
        if draw(st.booleans()):
            rows = draw(st.sampled_from([(4, 10), (), (1,)]))
            return Case(sample._each_row, rows, dtype, *draw(indices))
        filters = draw(st.sampled_from(sample._FILTERS))
        return Case(sample._arguments, shape, dtype, draw(layouts), draw(layouts), **filters)
    options = draw(st.sampled_from(activation._variants(name)))
    out = draw(outs if name == "gelu" else layouts)
    return Case(activation._arguments, name, shape, dtype, draw(layouts), out, **options)


@st.composite
def cases(draw, name):
    if name == "paged_attention":
        return draw(attention_cases(can_fuse=False))
    if name in ("fused_add_rms_norm", "linear", "sample") or "gelu" in name or "silu" in name:
        return draw(layer_cases(name))
    shape, dtype = draw(shapes), draw(dtypes)
    axis = None if "causal" in name else draw(st.integers(0, len(shape) - 1))
    if "norm" in name:
        out = draw(layouts if "backward" in name else outs)
        return Case(norm._arguments, name, shape, dtype, draw(layouts), out, draw(operands))
    if "dropout" in name:
        addend = st.none() | st.tuples(*(st.sampled_from([1, n]) for n in shape))
        values = (shape, dtype, draw(st.sampled_from([0, 0.3, 1])), draw(addend), draw(addend))
        options = {"layout": draw(layouts), "addends": draw(operands)}
        if "backward" in name:
            return Case(softmax_backward._dropout, *values, **options)
        return Case(softmax_dropout._arguments, *values, **options, inplace=draw(st.booleans()))
    if "softmax_backward" in name:
        three = draw(st.tuples(layouts | st.just("expanded"), layouts, layouts))
        case = Case(softmax_backward._arguments, shape, dtype, axis, three)
        return log_softmax.backward_case(case) if name.startswith("log") else case
    if "softmax" in name:
        return Case(softmax._arguments, shape, dtype, axis, x=draw(layouts), out=draw(outs))
    if name == "rotary_embedding":
        tokens = draw(st.lists(lengths, min_size=1, max_size=2).map(tuple))
        heads = draw(st.tuples(lengths, st.none() | lengths))
        width, offset = 2 * draw(lengths), draw(st.integers(0, 3))
        return Case(
            *(rotary._arguments, tokens, heads, 19, dtype, draw(st.booleans()), width),
            layout=draw(layouts),
            table=(draw(st.sampled_from([dtype, "f32"])), draw(layouts)),
            indices=draw(indices),
            rope_dim_offset=offset,
            inverse=draw(st.booleans()),
        )
    tokens, heads, dim = draw(st.tuples(lengths, lengths, lengths))
    recipe = (cache._arguments, (tokens, heads, dim), dtype)
    if name == "rope_and_cache":
        recipe = (fused._rope, (tokens, heads, 2 * dim), draw(lengths), dtype, draw(st.booleans()))
    return Case(
        *recipe,
        fp8=draw(fp8s),
        cache=draw(caches),
        source=draw(layouts),
        value_dim=draw(st.none() | lengths),
        block_size=draw(lengths),
        padded=draw(st.booleans()),
        slots=draw(indices),
    )


@pytest.mark.usefixtures("forward_strides")
@pytest.mark.parametrize("name", [*SPECS, "fused attention"])
@pytest.mark.parametrize("count", [20, pytest.param(300, marks=pytest.mark.full)])
def test_drawn_layouts(name, count, execute):
    spec = ascend.with_own_mask(SPECS.get(name, paged_attention.SPEC), execute)

    @settings(max_examples=count)
    @given(cases(name) if name in SPECS else attention_cases(can_fuse=True))
    def check(case):
        verify(spec, case, [execute])

    check()
