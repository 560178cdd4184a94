from functools import partial

import numpy as np
import pytest

from ferrule._specs.arena import Arena
from native_runner import NativeRunner


@pytest.fixture
def runner(native_command):
    runner = NativeRunner(native_command("ascend_case_runner"))
    yield runner
    runner.close()  # LeakSanitizer has its say here.


@pytest.fixture
def execute(runner):
    """Runs a call on the double, and holds it to what every call promises."""

    def call(device, spec, arguments, **settings):
        try:
            return runner.call(device, spec, arguments, **settings)
        finally:
            assert runner.notes["handles"] == runner.notes["waits"] == "0"
            assert int(runner.notes["copied_bytes"]) <= 16  # The index flag, there and back.

    return partial(call, "ascend:1")


@pytest.fixture
def forward_strides(monkeypatch):
    """Cases get no negative stride, which Ascend would refuse."""
    blank = Arena.blank

    def forward(*arguments):
        array = blank(*arguments)
        backward = [axis for axis, stride in enumerate(array.strides) if stride < 0]
        return np.flip(array, backward) if backward else array

    monkeypatch.setattr(Arena, "blank", forward)
