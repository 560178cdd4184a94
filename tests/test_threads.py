"""Threads: the same bits at any count, concurrent callers, fork, and whose pool is used."""

import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ferrule
from ferrule._specs import (
    SPECS,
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

CASES = [
    ("linear", Case(linear._arguments, (5,), 1001, 900, "f32")),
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
    ("layer_norm", Case(norm._arguments, "layer_norm", (1001, 77), "f32")),
    ("layer_norm_backward", Case(norm._arguments, "layer_norm_backward", (3001, 77), "f32")),
    ("rotary_embedding", Case(rotary_embedding._arguments, (333,), (8, 2), 64, "bf16")),
    (
        "reshape_and_cache_flash",
        Case(reshape_and_cache_flash._arguments, (333, 8, 64), "f16", fp8="fp8"),
    ),
]


def everything_written(name, case):
    _, arguments = case.build()
    result = SPECS[name].function(**arguments)
    arrays = [result, *arguments.values()]
    return [array.tobytes() for array in arrays if isinstance(array, np.ndarray)]


def run_python(code, **environment):
    prelude = """
        import glob, os, numpy as np, ferrule
        def own_threads():
            names = (open(path).read() for path in glob.glob("/proc/self/task/*/comm"))
            return sum(name == "ferrule\\n" for name in names)
    """
    script = textwrap.dedent(prelude) + textwrap.dedent(code)
    command = [sys.executable, "-c", script]
    return subprocess.check_output(
        command, text=True, timeout=120, env=os.environ | environment
    ).split()


@pytest.mark.usefixtures("_each_target")
@pytest.mark.parametrize(("name", "case"), CASES, ids=[f"{n} {c.name}" for n, c in CASES])
def test_the_same_bits_at_every_thread_count(name, case):
    results = []
    for threads in (1, 2, 3, 7):
        ferrule.set_num_threads(threads)
        results.append(everything_written(name, case))
    assert results[1:] == results[:-1]


def test_helpers_flush_subnormals_as_the_caller_does():
    x = np.tile(np.float32([0, 0, 0, 0, -86.5]), (200_000, 1))
    ferrule.set_num_threads(2)
    assert ferrule.softmax(x).view(np.uint32).all()
    torch.set_flush_denormal(True)
    try:
        flushed = ferrule.softmax(x)
    finally:
        torch.set_flush_denormal(False)
    assert not flushed[:, -1].any()


def test_concurrent_callers():
    alone = [everything_written(*case) for case in CASES]
    with ThreadPoolExecutor(6) as callers:
        together = list(callers.map(lambda case: everything_written(*case), CASES * 5))
    assert together == alone * 5


def test_long_calls_release_the_gil():
    x = np.zeros((2000, 4000), np.float32)
    turns = []
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # So the other thread runs only if a call lets it.
    try:
        go = threading.Event()
        other = threading.Thread(target=lambda: turns.append(go.wait()))
        other.start()
        go.set()
        for _ in range(500):
            if not turns:
                ferrule.softmax(x, out=x)
        assert turns
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.parametrize("wrap", ["", "torch.from_numpy"])
def test_a_threaded_call_after_fork(wrap):
    code = f"""
        import torch
        torch.set_num_threads(2)
        x = np.zeros((512, 1024), np.float32)
        ferrule.softmax({wrap}(x))
        child = os.fork()
        result = np.asarray(ferrule.softmax({wrap}(x)))
        if child == 0:
            os._exit(0 if (result == 1 / 1024).all() else 1)
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(code, FERRULE_NUM_THREADS="2") == ["0"]


def test_threads_start_only_for_long_calls_on_other_arrays_than_pytorchs():
    code = """
        import torch
        torch.set_num_threads(3)
        ferrule.softmax(np.zeros(100))
        ferrule.softmax(torch.zeros(512, 1024))
        print(own_threads())
        ferrule.softmax(np.zeros((512, 1024)))
        print(own_threads())
    """
    assert run_python(code, FERRULE_NUM_THREADS="3") == ["0", "2"]


def test_the_default_count_follows_affinity():
    code = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(ferrule.num_threads())
    """
    assert run_python(code, FERRULE_NUM_THREADS="") == ["1"]


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="set_num_threads: count is -1"):
        ferrule.set_num_threads(-1)
    with pytest.raises(ferrule.UnsupportedError, match=f"'Z80', expected .*{ferrule.cpu_target()}"):
        ferrule.set_cpu_target("Z80")


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((4096, 4096), -1), ((2**24,), 0), ((4096, 4096), 0), ((2**17, 32), 0), ((2**19, 32), 0)],
)
def test_working_memory_is_a_few_megabytes_a_thread(shape, dim):
    code = f"""
        def peak_kilobytes():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        x = np.ones({shape}, np.float32)
        before = peak_kilobytes()
        ferrule.softmax(x, {dim}, out=x)
        print(peak_kilobytes() - before)
    """
    assert int(run_python(code, FERRULE_NUM_THREADS="1")[0]) < 6 * 1024
