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
from ferrule._specs import SPECS
from threaded_cases import THREADED_CASES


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
@pytest.mark.parametrize(
    ("name", "case"), THREADED_CASES, ids=[f"{n} {c.name}" for n, c in THREADED_CASES]
)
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
    alone = [everything_written(*case) for case in THREADED_CASES]
    with ThreadPoolExecutor(6) as callers:
        together = list(callers.map(lambda case: everything_written(*case), THREADED_CASES * 5))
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


def test_a_fork_during_other_threads_calls():
    code = """
        import signal, threading
        x, stop = np.zeros((512, 1024), np.float32), threading.Event()
        def call_until_stopped():
            while not stop.is_set():
                ferrule.softmax(x)
        for _ in range(2):
            threading.Thread(target=call_until_stopped).start()
        for _ in range(30):
            child = os.fork()
            if child == 0:
                signal.alarm(60)
                os._exit(0 if (ferrule.softmax(x) == 1 / 1024).all() and own_threads() == 1 else 1)
            print(os.waitpid(child, 0)[1])
        stop.set()
    """
    assert run_python(code, FERRULE_NUM_THREADS="2") == ["0"] * 30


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
            words = open("/proc/self/status").read().split()
            peak, code = (int(words[words.index(name) + 1]) for name in ("VmHWM:", "RssFile:"))
            return peak - code
        x = np.ones({shape}, np.float32)
        before = peak_kilobytes()
        ferrule.softmax(x, {dim}, out=x)
        print(peak_kilobytes() - before)
    """
    assert int(run_python(code, FERRULE_NUM_THREADS="1")[0]) < 6 * 1024
