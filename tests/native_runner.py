"""Runs calls in tests/native/case_runner.cc, which describes the protocol."""

import ctypes
import inspect
import subprocess

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ferrule import UnsupportedError
from ferrule._specs.arena import DTYPES

TYPE_CODES = {dtype: code for code, dtype in enumerate([*DTYPES.values(), np.dtype(bool)], 1)}
ERRORS = dict(
    enumerate([ValueError, TypeError, IndexError, UnsupportedError, MemoryError, RuntimeError], 1)
)


def blank_result(name, given):
    model = next(iter(given.values()))
    rows = model.shape[:-1]
    match name:
        case "sample":
            return np.zeros(rows, np.int64)
        case "silu_and_mul" | "gelu_and_mul":
            return np.zeros((*rows, model.shape[-1] // 2), model.dtype)
        case "linear":
            return np.zeros((*rows, len(given["weight"])), model.dtype)
        case "paged_attention":
            return np.zeros((*rows, given["value_cache"].shape[-1]), model.dtype)
    return np.zeros(model.shape, model.dtype)


def as_c_arguments(spec, arguments):
    """Do the little that the Python binding does: fill in defaults and make the result."""
    bound = inspect.signature(spec.function).bind(**arguments)
    bound.apply_defaults()
    given = bound.arguments
    given.pop("dtype", None)
    if given.get("out", ...) is None:
        given["out"] = blank_result(spec.name, given)
    if given.get("return_lse"):
        given["lse"] = np.zeros(given["query"].shape[:2], np.float32)
    if "causal" in given:
        given |= {
            "is_bidirectional": not given["causal"],
            "scale_is_given": given["scale"] is not None,
        }
    if "is_training" in given:
        given["is_inference"] = not given["is_training"]
    if "input" in given:
        source, inplace = given["input"], given.pop("inplace")
        drops = given["is_training"] and given["dropout_prob"] > 0
        given["out"] = source if inplace and not drops else np.zeros(source.shape, source.dtype)
        given["probabilities"] = source if inplace and drops else None
    return {name: value for name, value in given.items() if value is not None}


def covering_spans(arrays):
    """Return the stretches of memory that the arrays span, merged where they meet."""
    spans = []
    for low, high in sorted(bounds(array) for array in arrays):
        if spans and low <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], high)
        else:
            spans.append([low, high])
    return spans


def bounds(array):
    if array.size == 0:
        return array.ctypes.data, array.ctypes.data
    return byte_bounds(array.view(f"u{array.itemsize}"))


def memory(low, high):
    return (ctypes.c_char * (high - low)).from_address(low)


class NativeRunner:
    def __init__(self, command):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        targets = self.process.stdout.readline().decode().split()
        assert targets, "the runner did not start"
        self.cpu_targets = [target for target in targets if ":" not in target]

    def close(self):
        self.process.communicate()
        assert self.process.returncode == 0

    def call(self, target, spec, arguments, **settings):
        """`settings` are for the device, which leaves its `notes` on the call."""
        given = as_c_arguments(spec, arguments) | settings
        arrays = {name: value for name, value in given.items() if isinstance(value, np.ndarray)}
        spans = covering_spans(arrays.values())
        for low, high in spans:
            self.send("buffer", high - low, low % 64)
            self.process.stdin.write(memory(low, high))
        for name, value in given.items():
            if name in arrays:
                address = value.ctypes.data
                index = next(i for i, (low, high) in enumerate(spans) if low <= address <= high)
                place = (index, address - spans[index][0], TYPE_CODES[value.dtype], value.ndim)
                strides = (stride // value.itemsize for stride in value.strides)
                self.send("tensor", name, *place, *value.shape, *strides)
            else:
                self.send("scalar", name, int(value) if isinstance(value, bool) else value)
        self.send("run", spec.name, target)
        self.process.stdin.flush()

        self.notes = dict(
            word.split("=") for word in self.process.stdout.readline().decode().split()
        )
        status, _, message = self.process.stdout.readline().decode().partition(" ")
        assert status, "the runner died"
        for low, high in spans:
            self.process.stdout.readinto(memory(low, high))
        if int(status):
            raise ERRORS[int(status)](message.strip())
        return (given["out"], given["lse"]) if "lse" in given else given.get("out")

    def send(self, *words):
        self.process.stdin.write(f"{' '.join(map(str, words))}\n".encode())
