"""The CPU's case list on the real GPU source: at 32 lanes with clusters, and at 64 without."""

import subprocess
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from case_shares import quick_or_rest, share_of
from ferrule._specs import SPECS, paged_attention, sample, softmax, softmax_dropout
from ferrule._specs.arena import DATA_TYPES, FLOATING_TYPES, LAYOUTS
from ferrule._specs.spec import Case, verify
from native_runner import NativeRunner


@pytest.fixture(params=["cuda:0", "metax:0"], scope="module")
def emulated_executors(request, native_command):
    runner = NativeRunner(native_command("case_runner"))
    yield [partial(runner.call, request.param)]
    runner.close()


@pytest.mark.parametrize("name", SPECS)
@quick_or_rest
def test_case_list(name, quick, emulated_executors):
    for case in share_of(SPECS[name], quick, small_bytes=2**20):
        verify(SPECS[name], case, emulated_executors)


def test_32_lanes_without_clusters(native_command):
    runner = NativeRunner(native_command("case_runner"))
    for spec, case in [
        (softmax.SOFTMAX, Case(softmax._arguments, (2, 32768), "f16")),
        (softmax.SOFTMAX, Case(softmax._arguments, (2, 32769), "f32", out="in_place")),
        (softmax.SOFTMAX, Case(softmax._arguments, (1025, 37), "bf16", 0)),
        (softmax_dropout.SPEC, Case(softmax_dropout._arguments, (2, 16385), "bf16", inplace=True)),
        (sample.SPEC, Case(sample._arguments, (2, 50001), "f32", top_k=900, top_p=0.9)),
    ]:
        verify(spec, case, [partial(runner.call, "cuda:1")])
    runner.close()


shapes = st.lists(st.sampled_from([1, 2, 3, 8, 19, 32, 70, 300, 2100]), min_size=1, max_size=5)
shapes = shapes.map(tuple).filter(lambda shape: np.prod(shape) < 50_000)
dtypes, layouts = st.sampled_from(FLOATING_TYPES), st.sampled_from(LAYOUTS)
seeded = settings(max_examples=200, suppress_health_check=["differing_executors"])


@seeded
@given(shapes, dtypes, dtypes, st.integers(0, 4), layouts, layouts)
def test_softmax_in_random_layouts(emulated_executors, shape, dtype, to, axis, x, out):
    case = Case(softmax._arguments, shape, dtype, axis % len(shape), x=x, out=out, to=to)
    verify(softmax.SOFTMAX, case, emulated_executors)


@seeded
@given(shapes, dtypes, layouts, st.tuples(dtypes, layouts), st.booleans(), st.randoms())
def test_dropout_in_random_layouts(emulated_executors, shape, dtype, layout, addends, inplace, rng):
    mask, bias = (tuple(rng.choice([1, n]) for n in shape) for _ in range(2))
    options = {"layout": layout, "addends": addends, "inplace": inplace}
    case = Case(softmax_dropout._arguments, shape, dtype, 0.3, mask, bias, **options)
    verify(softmax_dropout.SPEC, case, emulated_executors)


sequences = st.tuples(st.sampled_from([0, 1, 1, 2, 5, 33, 140]), st.integers(0, 1500))


@settings(seeded, max_examples=25)
@given(
    st.lists(sequences, min_size=1, max_size=4),
    st.sampled_from([(1, 1), (4, 2), (7, 1), (17, 1)]),
    st.sampled_from(DATA_TYPES),
    st.sampled_from([None, "fp8"]),
    st.sampled_from([None, 3, 700]),
    st.booleans(),
)
def test_attention_on_random_batches(emulated_executors, batch, heads, dtype, fp8, window, causal):
    options = {"fp8": fp8, "window": window, "causal": causal, "padding": 1, "return_lse": True}
    case = Case(paged_attention._arguments, *zip(*batch, strict=True), heads, 16, dtype, **options)
    verify(paged_attention.SPEC, case, emulated_executors)


def test_c_api(native_command):
    run = subprocess.run(
        native_command("gpu_api_test"), capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.endswith(" passed, 0 failed\n")
