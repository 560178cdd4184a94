from functools import partial

import pytest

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
