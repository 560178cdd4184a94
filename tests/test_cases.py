"""Every operator's case list, through every interface and on every SIMD target."""

import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule._specs import SPECS, softmax, softmax_dropout
from ferrule._specs.accuracy import MismatchError
from ferrule._specs.arena import DTYPES, FLOATING_TYPES, LAYOUTS, bits
from ferrule._specs.spec import Case, call_directly, verify


@pytest.mark.parametrize("name", SPECS)
def test_case_list(name, executors):
    for case in SPECS[name].cases():
        verify(SPECS[name], case, executors)


def test_native_api(native_command):
    run = subprocess.run(native_command("api_test"), capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.endswith(" passed, 0 failed\n")


shapes = st.lists(st.sampled_from([1, 2, 3, 7, 19, 20, 33, 70, 300]), min_size=1, max_size=5)
shapes = shapes.map(tuple).filter(lambda shape: np.prod(shape) < 100_000)
dtypes, layouts = st.sampled_from(FLOATING_TYPES), st.sampled_from(LAYOUTS)


@pytest.mark.usefixtures("_each_target")
class TestRandomLayouts:
    @settings(
        max_examples=300, suppress_health_check=["function_scoped_fixture", "differing_executors"]
    )
    @given(shapes, dtypes, st.integers(0, 4), layouts, layouts | st.just("in_place"))
    def test_softmax(self, shape, dtype, axis, x, out):
        case = Case(softmax._arguments, shape, dtype, axis % len(shape), x=x, out=out)
        verify(softmax.SOFTMAX, case)

    @settings(
        max_examples=300, suppress_health_check=["function_scoped_fixture", "differing_executors"]
    )
    @given(shapes, dtypes, layouts, st.tuples(dtypes, layouts), st.booleans(), st.randoms())
    def test_softmax_dropout(self, shape, dtype, layout, addends, inplace, random):
        mask, bias = (tuple(random.choice([1, n]) for n in shape) for _ in range(2))
        options = {"layout": layout, "addends": addends, "inplace": inplace}
        case = Case(softmax_dropout._arguments, shape, dtype, 0.3, mask, bias, **options)
        verify(softmax_dropout.SPEC, case)


def two_steps_off(out):
    bits(out)[1, 5] += 2 if out.itemsize == 2 else 300


def all_zeros(out):
    out[...] = 0


def one_nan(out):
    out[0, 0] = np.nan


def one_past_the_end(out):
    np.lib.stride_tricks.as_strided(bits(out), (out.size + 1,), (out.itemsize,))[-1] = 0


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("spoil", [two_steps_off, all_zeros, one_nan, one_past_the_end])
def test_verification_notices(dtype, spoil):
    def spoiled(spec, arguments):
        assert arguments["out"].dtype == DTYPES[dtype]
        spoil(call_directly(spec, arguments))

    with pytest.raises(MismatchError):
        verify(softmax.SOFTMAX, Case(softmax._arguments, (3, 5000), dtype), [spoiled])
