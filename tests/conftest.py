import shlex
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import ferrule
from ferrule._bench.peer_torch import as_tensors
from ferrule._specs.mirror import as_arrays
from ferrule._specs.spec import call_directly
from native_runner import NativeRunner


def pytest_configure(config):
    if config.pluginmanager.hasplugin("hypothesispytest"):  # The GPU's own tests do without it.
        from hypothesis import settings

        settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
        settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--native", type=Path, help="the build folder of the native tests")
    parser.addoption("--qemu", default="", help="the command that runs programs built there")
    parser.addoption("--gpu-emulator", type=Path, help="the build folder of the emulator preset")


@pytest.fixture(scope="session")
def native_command(request):
    folder = request.config.getoption("native")
    if folder is None:
        pytest.skip("needs --native, which make test passes")
    return lambda program: [*shlex.split(request.config.getoption("qemu")), folder / program]


@pytest.fixture(autouse=True)
def _default_settings():
    yield
    ferrule.set_cpu_target(ferrule.cpu_targets()[0])
    ferrule.set_num_threads(0)


@pytest.fixture(params=ferrule.cpu_targets())
def _each_target(request):
    ferrule.set_cpu_target(request.param)


def call_on_target(target, spec, arguments):
    ferrule.set_cpu_target(target)
    return call_directly(spec, arguments)


def call_with_tensors(spec, arguments):
    arrays = [value for value in arguments.values() if isinstance(value, np.ndarray)]
    if any(stride < 0 for array in arrays for stride in array.strides):
        return call_directly(spec, arguments)  # PyTorch has no negative strides.
    tensors = as_tensors(arguments)
    if "dtype" in tensors:
        tensors["dtype"] = getattr(torch, tensors["dtype"].name)
    return as_arrays(spec.function(**tensors))


@pytest.fixture(params=["numpy", "torch", "native"])
def executors(request):
    """The ways to run a call through one interface: one for each SIMD target."""
    if request.param == "numpy":
        yield [partial(call_on_target, target) for target in ferrule.cpu_targets()]
    elif request.param == "torch":
        yield [call_with_tensors]
    else:
        runner = NativeRunner(request.getfixturevalue("native_command")("case_runner"))
        yield [partial(runner.call, target) for target in runner.cpu_targets]
        runner.close()
