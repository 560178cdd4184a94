"""The CPU's case list on the real GPU source: at 32 lanes with clusters, and at 64 without."""

import subprocess
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule._specs import SPECS, softmax, softmax_dropout
from ferrule._specs.arena import FLOATING_TYPES, LAYOUTS
from ferrule._specs.spec import Case, verify
from native_runner import NativeRunner

SMALL_BYTES = 2**20


@pytest.fixture(params=["cuda:0", "metax:0"], scope="module")
def emulated_executors(request, native_command):
    runner = NativeRunner(native_command("case_runner"))
    yield [partial(runner.call, request.param)]
    runner.close()


def is_small(case):
    arena, _ = case.build()
    return sum(buffer.nbytes for buffer in arena.buffers) <= SMALL_BYTES


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("small", [True, pytest.param(False, marks=pytest.mark.full)])
def test_case_list(name, small, emulated_executors):
    cases = [case for case in SPECS[name].cases() if is_small(case) == small]
    assert cases
    for case in cases:
        verify(SPECS[name], case, emulated_executors)


def test_32_lanes_without_clusters(native_command):
    runner = NativeRunner(native_command("case_runner"))
    for spec, case in [
        (softmax.SOFTMAX, Case(softmax._arguments, (2, 32768), "f16")),
        (softmax.SOFTMAX, Case(softmax._arguments, (2, 32769), "f32", out="in_place")),
        (softmax.SOFTMAX, Case(softmax._arguments, (1025, 37), "bf16", 0)),
        (softmax_dropout.SPEC, Case(softmax_dropout._arguments, (2, 16385), "bf16", inplace=True)),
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


def test_c_api(native_command):
    run = subprocess.run(
        native_command("gpu_api_test"), capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.endswith(" passed, 0 failed\n")
