"""The Python path and the `ferrule` command, as far as a stand-in for torch_npu shows them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ferrule._specs import SPECS

STAND_IN = Path(__file__).parent / "stand_in"
ROOT = Path(__file__).parents[2]


@pytest.fixture
def build(request):
    folder = request.config.getoption("gpu_emulator")
    if folder is None:
        pytest.skip("needs --gpu-emulator, which make test passes")
    return folder.absolute()


def run(*command, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_module(build, *arguments, modules=None):
    return run(
        *(sys.executable, "-m", *arguments),
        FERRULE_BACKEND_PATH=modules or build / "ferrule",
        ACL_DOUBLE=build / "ascend_toolkit/libacl_double.so",
        PYTHONPATH=f"{STAND_IN}:{ROOT / 'tests'}",
    )


def test_calls(build):
    assert " passed" in run_module(build, "pytest", STAND_IN / "npu_calls.py")


def test_info(build):
    assert "ascend: 2 NPUs" in run_module(build, "ferrule", "info")


def test_check(build):
    output = run_module(build, "ferrule", "check", *SPECS, "--device", "npu", "--part", "3/41")
    assert output.count("cases on a stand-in: ok") == len(SPECS)
    assert "left out, as Ascend has no float64" in output


def test_bench(build):
    command = ("bench", "rotary_embedding", "--device", "npu")
    output = run_module(build, "ferrule", *command, "--match", "[32] ", "--json")
    (result,) = json.loads(output)["results"]
    assert set(result["peers"]) == {"torch", "torch_npu"}


@pytest.mark.full
def test_cmake_finds_a_toolkit(build, tmp_path):
    """The double's headers and library, laid out as CANN lays out its own."""
    toolkit, folder = tmp_path / "cann", tmp_path / "build"
    (toolkit / "lib64").mkdir(parents=True)
    (toolkit / "include").symlink_to(build / "ascend_toolkit/include")
    for name in ("ascendcl", "nnopbase", "opapi_math", "opapi_nn", "opapi_transformer"):
        (toolkit / f"lib64/lib{name}.so").symlink_to(build / "ascend_toolkit/libacl_double.so")
    options = ("-GNinja", "-DFERRULE_GPU=ascend", "-DFERRULE_WERROR=ON")
    run("cmake", "-S", ROOT, "-B", folder, *options, ASCEND_HOME_PATH=toolkit)
    run("cmake", "--build", folder, "--target", "ferrule_gpu")
    checking = ("ferrule", "check", "rms_norm", "--device", "npu", "--part", "1/100")
    assert ": ok" in run_module(build, *checking, modules=folder / "ferrule")


@pytest.mark.full
def test_cmake_refuses_a_toolkit_without_operators(tmp_path):
    (tmp_path / "include/acl").mkdir(parents=True)
    (tmp_path / "include/acl/acl.h").touch()
    command = ("cmake", "-S", ROOT, "-B", tmp_path / "build", "-GNinja", "-DFERRULE_GPU=ascend")
    with pytest.raises(AssertionError, match="no working toolkit for it was found"):
        run(*command, ASCEND_HOME_PATH=tmp_path)
