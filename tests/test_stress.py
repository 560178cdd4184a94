"""Fuzzing, guard pages, racing threads, failing allocations and leaks."""

import ctypes
import gc
import mmap
import signal
import subprocess
import sys
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import ferrule
from ferrule._bench.peer_torch import as_tensors
from ferrule._specs import SPECS
from ferrule._specs.spec import call_directly, verify
from native_runner import NativeRunner, covering_spans, memory
from threaded_cases import THREADED_CASES

ROOT = Path(__file__).parent.parent
each_threaded_case = pytest.mark.parametrize(
    ("name", "case"), THREADED_CASES, ids=[f"{n} {c.name}" for n, c in THREADED_CASES]
)


@pytest.mark.parametrize(("backend", "calls"), [("cpu", 8000), ("cuda", 700), ("metax", 700)])
def test_seeded_fuzzing(native_command, backend, calls):
    command = native_command("seeded_fuzzer")
    if backend != "cpu" and not list(command[-1].parent.glob(f"ferrule/*{backend}*")):
        pytest.skip("this build has no emulator")
    accepted = int(subprocess.check_output([*command, backend, "0", str(calls)]))
    assert calls / 3 < accepted < calls * 2 / 3


def test_an_empty_tensor_takes_no_scratch_for_its_long_rows():
    empty, grad_bias = np.zeros((0, 2**40), np.float32), np.ones(1)
    ferrule.softmax_dropout_backward(empty, empty, 0.5, seed=0, grad_bias=grad_bias)
    assert grad_bias == 0


def between_guards(size, at_end):
    """Return bytes that touch a page which faults."""
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    for guard in (whole.ctypes.data, whole.ctypes.data + mmap.PAGESIZE + pages):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), mmap.PAGESIZE, 0) == 0
    return whole[mmap.PAGESIZE + (pages - size) * at_end :][:size]


def call_guarded(target, at_end, spec, arguments):
    """For what sanitizers cannot see: the release build's masked and partial vector accesses."""
    ferrule.set_cpu_target(target)
    arrays = {k: v for k, v in arguments.items() if isinstance(v, np.ndarray) and v.size}
    copies = {
        span: between_guards(span[1] - span[0], at_end)
        for span in map(tuple, covering_spans(arrays.values()))
    }
    moved = dict(arguments)
    for (low, high), copy in copies.items():
        copy[:] = np.frombuffer(memory(low, high), np.uint8)
        for name, array in arrays.items():
            if low <= array.ctypes.data < high:
                moved[name] = np.ndarray(
                    array.shape, array.dtype, copy, array.ctypes.data - low, array.strides
                )
                moved[name].flags.writeable = array.flags.writeable
    result = call_directly(spec, moved)
    for span, copy in copies.items():
        np.frombuffer(memory(*span), np.uint8)[:] = copy
    return result


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("step", [23, pytest.param(1, marks=pytest.mark.full)])
def test_tensors_against_guard_pages(name, step):
    routes = [
        partial(call_guarded, target, at_end)
        for target in ferrule.cpu_targets()
        for at_end in (False, True)
    ]
    for case in list(SPECS[name].cases())[::step]:
        verify(SPECS[name], case, routes)


@pytest.mark.parametrize(("at_end", "offset"), [(True, 5), (False, -1)])
def test_a_guard_page_faults(at_end, offset):
    code = f"""
import ctypes, test_stress
guarded = test_stress.between_guards(5, {at_end})
ctypes.string_at(guarded.ctypes.data + {offset}, 1)
"""
    run = subprocess.run([sys.executable, "-c", code], cwd=ROOT / "tests", check=False)
    assert run.returncode == -signal.SIGSEGV


@pytest.mark.full
@each_threaded_case
def test_callers_do_not_race(name, case):
    runner = NativeRunner([ROOT / "build/sanitize-threads/stress_runner"])
    verify(SPECS[name], case, [partial(runner.call, "stress:0", callers=4)])
    runner.close()


@each_threaded_case
def test_a_failed_allocation_is_refused_with_nothing_written(name, case, native_command):
    runner = NativeRunner(native_command("stress_runner"))
    verify(SPECS[name], case, [partial(runner.call, "stress:0")])
    assert int(runner.notes["refusals"]) > 0
    runner.close()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def cost(arguments):
    arrays = [value for value in arguments.values() if isinstance(value, np.ndarray)]
    usable = all(array.size and min(array.strides, default=0) >= 0 for array in arrays)
    return sum(array.size for array in arrays) if usable else np.inf


@pytest.mark.parametrize("wrap", [dict, as_tensors])
@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("rounds", [300, pytest.param(2600, marks=pytest.mark.full)])
def test_many_calls_leak_nothing(name, wrap, rounds):
    """In full, over a million. One in ten is refused, and each of the rest makes its result."""
    built = (case.build()[1] for case in islice(SPECS[name].cases(), 0, 1200, 29))
    arguments = min(built, key=cost)
    arguments = wrap({key: value for key, value in arguments.items() if key != "out"})
    wrong = arguments | {next(iter(arguments)): "no array"}
    function = SPECS[name].function

    def measure_after(count):
        for _ in range(count):
            for _ in range(9):
                function(**arguments)
            with pytest.raises(TypeError):
                function(**wrong)
        gc.collect()
        arrays = [value for value in arguments.values() if hasattr(value, "shape")]
        return (
            [sys.getrefcount(array) for array in arrays],
            sys.getallocatedblocks(),
            resident_bytes(),
        )

    references, blocks, resident = measure_after(100)
    after = measure_after(rounds)
    assert after[0] == references
    assert after[1] - blocks < 200
    assert after[2] - resident < 256 << 10
