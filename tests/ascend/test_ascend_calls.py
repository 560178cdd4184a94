"""What a call costs, and what it leaves behind when the vendor fails."""

import itertools

import pytest
from routes import routes

from ferrule._specs import ascend, linear, paged_attention
from ferrule._specs import reshape_and_cache_flash as cache
from ferrule._specs.spec import Case, verify

INDEXED = (
    "rotary_embedding",
    "reshape_and_cache_flash",
    "rope_and_cache",
    "paged_attention",
    "sample",
)

pytestmark = pytest.mark.usefixtures("forward_strides")


def each_route(tokens):
    return [pytest.param(*route, id=f"{route[0].name} {route[1].name}") for route in routes(tokens)]


@pytest.mark.parametrize(("spec", "case", "launches"), each_route(1) + each_route(4096))
def test_budget(spec, case, launches, runner, execute):
    verify(ascend.with_own_mask(spec, execute), case, [execute])
    assert int(runner.notes["launches"]) == launches
    assert int(runner.notes["copies"]) == 2 * (spec.name in INDEXED)


@pytest.mark.parametrize("layout", ["dense", "HND", "stepped", "transposed", "packed_heads"])
def test_a_cache_is_never_copied(layout, runner, execute):
    arena, arguments = Case(cache._arguments, (2, 2, 8), "f32").build()
    caches = cache.blank_caches(arena, (500, 16, 2, 8), 8, "f32", layout)
    execute(cache.SPEC, arguments | dict(zip(("key_cache", "value_cache"), caches, strict=True)))
    assert int(runner.notes["scratch_bytes"]) < caches[0].nbytes / 100


@pytest.mark.parametrize("layout", ["dense", "HND", "stepped", "transposed", "packed_heads"])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_attention_never_copies_a_cache(layout, dtype, runner, execute):
    arena, arguments = Case(paged_attention._arguments, 1, (3, 2), (2, 2), 16, dtype).build()
    caches = cache.blank_caches(arena, (2000, 16, 2, 16), 16, dtype, layout)
    arguments |= dict(zip(("key_cache", "value_cache"), caches, strict=True))
    execute(paged_attention.SPEC, arguments)
    assert int(runner.notes["scratch_bytes"]) < caches[0].nbytes / 100


@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_a_weight_is_never_copied(layout, runner, execute):
    case = Case(linear._arguments, (1,), 500, 400, "bf16", weight=layout, bias=("f32", "dense"))
    verify(linear.SPEC, case, [execute])
    assert int(runner.notes["scratch_bytes"]) < 4000


def fail_one_call(number, spec, arguments, runner, execute):
    """Return the vendor's function that failed, or "" if there were too few calls."""
    try:
        execute(spec, arguments, failing_call=number)
        error = None
    except (RuntimeError, MemoryError) as raised:
        error = raised
    failed = runner.notes["failed"]
    if failed in ("", "aclrtGetDevice"):  # That is how a thread with no device looks.
        assert error is None
    elif failed == "aclrtMalloc":  # Behind the context's callback.
        assert isinstance(error, MemoryError)
    else:
        assert str(error).startswith(f"{spec.name}: ")
        assert str(error).count("[") == 1
        assert f"[{failed}: it was told to fail]" in str(error)
    launching = failed.startswith(("aclnn", "aclrtMemcpy")) and not failed.endswith("Size")
    assert error is None or launching or runner.notes["launches"] == "0"
    return failed


@pytest.mark.parametrize(("spec", "case", "launches"), each_route(2))
def test_each_vendor_call_fails_in_turn(spec, case, launches, runner, execute):
    _, arguments = case.build()
    execute(spec, arguments)
    attempts = (fail_one_call(n, spec, arguments, runner, execute) for n in itertools.count(1))
    failed = list(itertools.takewhile(bool, attempts))
    assert sum(name.startswith("aclnn") for name in failed) == 2 * launches


@pytest.mark.parametrize(
    ("number", "function"),
    [(1, "aclrtGetDeviceCount"), (3, "aclrtSetDevice"), (4, "aclrtMallocHost")],
)
def test_the_first_calls_setup_can_fail(number, function, runner, execute):
    spec, case, _ = routes(2)[0]
    assert fail_one_call(number, spec, case.build()[1], runner, execute) == function
    verify(spec, case, [execute])
