"""Drawn shapes and layouts. Most shuffled ones in the case list have a negative stride."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule._specs import SPECS, ascend, norm, softmax, softmax_backward, softmax_dropout
from ferrule._specs import reshape_and_cache_flash as cache
from ferrule._specs import rotary_embedding as rotary
from ferrule._specs.arena import DATA_TYPES, Arena
from ferrule._specs.spec import Case, verify

lengths = st.sampled_from([1, 2, 3, 8])
shapes = st.lists(lengths, min_size=2, max_size=8).map(tuple).filter(lambda s: np.prod(s) < 2000)
dtypes = st.sampled_from(DATA_TYPES)
layouts = st.sampled_from(["shuffled", "dense", "padded", "stepped", "transposed"])
outs = layouts | st.just("in_place")
operands = st.tuples(dtypes, layouts)
indices = st.tuples(st.sampled_from(["i32", "i64"]), layouts)


@pytest.fixture(autouse=True)
def _forward_strides(monkeypatch):
    blank = Arena.blank

    def forward(*arguments):
        array = blank(*arguments)
        backward = [axis for axis, stride in enumerate(array.strides) if stride < 0]
        return np.flip(array, backward) if backward else array

    monkeypatch.setattr(Arena, "blank", forward)


@st.composite
def cases(draw, name):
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
        return Case(softmax_backward._arguments, shape, dtype, axis, three)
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
    caches = layouts | st.sampled_from(["HND", "packed_blocks", "packed_heads"])
    return Case(
        *(cache._arguments, draw(st.tuples(lengths, lengths, lengths)), dtype),
        cache=draw(caches),
        source=draw(layouts),
        value_dim=draw(st.none() | lengths),
        block_size=draw(lengths),
        padded=draw(st.booleans()),
        slots=draw(indices),
    )


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("count", [20, pytest.param(300, marks=pytest.mark.full)])
def test_drawn_layouts(name, count, execute):
    spec = ascend.with_own_mask(SPECS[name], execute)

    @settings(max_examples=count)
    @given(cases(name))
    def check(case):
        verify(spec, case, [execute])

    check()
