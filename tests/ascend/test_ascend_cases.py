"""The common case list, and what is special to Ascend, on the real back end over the double."""

import subprocess

import numpy as np
import pytest

from case_shares import quick_or_rest, share_of
from ferrule import UnsupportedError
from ferrule._specs import SPECS, ascend, norm, softmax, softmax_dropout
from ferrule._specs import reshape_and_cache_flash as cache
from ferrule._specs import rotary_embedding as rotary
from ferrule._specs.accuracy import MismatchError
from ferrule._specs.arena import DATA_TYPES, bits
from ferrule._specs.spec import Case, verify


@pytest.mark.parametrize("name", SPECS)
@quick_or_rest
def test_case_list(name, quick, runner, execute):
    spec = ascend.with_own_mask(SPECS[name], execute)
    passed = 0
    for case in share_of(spec, quick, small_bytes=2**18):
        try:
            verify(spec, case, [execute])
        except UnsupportedError:
            assert ascend.lacks(case.build()[1]), case.name
            assert runner.notes["launches"] == "0"
        else:
            passed += 1
    assert passed > 0


@pytest.mark.parametrize(
    ("name", "case", "words"),
    [
        ("softmax", Case(softmax._arguments, (2, 3), "f64"), "x has type float64"),
        ("softmax", Case(softmax._arguments, (2, 3), "f32", out="reversed"), "out has a negative"),
        ("rms_norm", Case(norm._arguments, "rms_norm", (2, 3), "f32", eps=1e-35), "eps is 1e-35"),
        ("rms_norm", Case(norm._arguments, "rms_norm", (2, 3), "f16", eps=1e-50), "eps is 1e-50"),
    ],
)
def test_what_the_hardware_lacks_is_named(name, case, words, execute):
    with pytest.raises(UnsupportedError, match=f"^{name}: .*{words}"):
        execute(SPECS[name], case.build()[1])


@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize(("heads", "width"), [(999, 2), (1000, 2), (1, 894), (1, 896), (1000, 896)])
def test_rotary_at_the_vendors_limits(heads, width, is_neox, execute):
    case = Case(rotary._arguments, (2,), (heads, 1), width, "bf16", is_neox, inverse=True)
    verify(rotary.SPEC, case, [execute])


@pytest.mark.parametrize("dtype", DATA_TYPES)
@pytest.mark.parametrize(("indices", "bad"), [("i32", -1), ("i64", 19), ("i64", 2**40)])
def test_a_bad_position_skips_its_token(dtype, indices, bad, execute):
    case = Case(rotary._arguments, (3,), (2, 1), 8, dtype, indices=(indices, "dense"))
    (_, good), (_, arguments) = case.build(), case.build()
    arguments["positions"][1] = bad
    arguments["query"][1, 0, :2] = np.inf, -0.0
    wanted = {name: bits(arguments[name]).copy() for name in ("query", "key")}
    execute(rotary.SPEC, good)
    with pytest.raises(IndexError, match="rotary_embedding skipped a token: positions has"):
        execute(rotary.SPEC, arguments)
    for name, values in wanted.items():
        values[::2] = bits(good[name])[::2]
        assert np.array_equal(bits(arguments[name]), values)


@pytest.mark.parametrize("layout", ["dense", "HND", "stepped", "packed_blocks", "packed_heads"])
@pytest.mark.parametrize(("indices", "bad"), [("i32", 16), ("i64", 17), ("i64", 2**63 - 1)])
def test_a_bad_slot_skips_its_token(layout, indices, bad, execute):
    def with_bad_slots(spec, arguments):
        slots = arguments["slot_mapping"]
        with pytest.raises(IndexError, match="flash skipped a token: slot_mapping has"):
            execute(spec, arguments | {"slot_mapping": np.where(slots < 0, bad, slots)})

    options = {"slots": (indices, "dense"), "padded": True, "block_size": 4}
    verify(
        cache.SPEC, Case(cache._arguments, (7, 2, 6), "f32", layout, **options), [with_bad_slots]
    )


def test_any_index_is_bad_where_there_is_no_room(execute):
    _, arguments = Case(rotary._arguments, (1,), (1, 1), 4, "f32").build()
    with pytest.raises(IndexError):
        execute(rotary.SPEC, arguments | {"cos_sin_cache": np.zeros((0, 4), np.float32)})
    _, arguments = Case(cache._arguments, (1, 1, 4), "f32").build()
    with pytest.raises(IndexError):
        execute(cache.SPEC, arguments | {n: arguments[n][:0] for n in ("key_cache", "value_cache")})


def test_the_mask_follows_seed_and_offset(execute):
    def mask(**draw):
        arguments = {"input": np.zeros(10_000, np.float32), "dropout_prob": 0.5} | draw
        return execute(softmax_dropout.SPEC, arguments) != 0

    first = mask(seed=1)
    assert np.array_equal(mask(seed=1), first)
    for other in (mask(seed=2), mask(seed=1 + 2**40), mask(seed=1, offset=1)):
        assert np.mean(other == first) == pytest.approx(0.5, abs=0.03)


def test_a_device_that_drops_everything_cannot_pass_as_its_own_mask():
    def all_zeros(_, arguments):
        return np.zeros_like(arguments["input"])

    spec = ascend.with_own_mask(softmax_dropout.SPEC, all_zeros)
    with pytest.raises(MismatchError, match="dropped 450 of 450"):
        verify(spec, Case(softmax_dropout._arguments, (9, 50), "f32"), [all_zeros])


@pytest.mark.parametrize("program", ["ascend_api_test", "ascend_double_test"])
def test_program(program, native_command):
    run = subprocess.run(native_command(program), capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.endswith(" passed, 0 failed\n")
