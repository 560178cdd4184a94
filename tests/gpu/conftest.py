import pytest
import torch
from gpus import EmulatedGpu, RealGpu, current

import ferrule


@pytest.fixture(scope="session")
def emulator_module(request):
    folder = request.config.getoption("gpu_emulator")
    if folder is None:
        pytest.skip("needs --gpu-emulator, which make test passes")
    return folder.absolute() / f"ferrule/libferrule_cuda-{ferrule.__version__}.so"


@pytest.fixture
def emulated(emulator_module, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("a process holds one back end, and here that is the real one")
    monkeypatch.setenv("FERRULE_BACKEND_PATH", str(emulator_module.parent))
    yield EmulatedGpu(emulator_module)
    ferrule.synchronize()
    current.in_use.clear()


@pytest.fixture
def hardware():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    yield RealGpu()
    ferrule.synchronize()


@pytest.fixture
def gpu(request):
    return request.getfixturevalue("hardware" if torch.cuda.is_available() else "emulated")
