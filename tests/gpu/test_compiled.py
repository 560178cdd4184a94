"""What the vendors' compilers make of the source. Nothing here runs a kernel."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import ferrule

pytestmark = pytest.mark.compiled
ROOT = Path(__file__).parents[2]
PACKAGES = Path(sysconfig.get_path("platlib"))
# For each data type: softmax's rows in two sizes, with and without dropout, and its columns; its
# logarithm's and its gradient's rows and columns; narrow and wide norms, both ways; two sums over
# rows; two rotary styles, alone and with each of two caches; an fp8 cache; three activations;
# attention's few and many rows at three head sizes, and its merge; sample. And a plain cache write
# for two sizes.
MAIN_KERNELS = 3 * (5 + 3 + 3 + 4 + 2 + 6 + 1 + 3 + 7 + 1) + 2


def run(*command, **environment):
    return subprocess.check_output(command, text=True, env=os.environ | environment)


@pytest.fixture(scope="module")
def nvidia_module():
    modules = list(PACKAGES.glob("ferrule/lib/ferrule/libferrule_cuda-*.so"))
    assert modules, "the ordinary build did not find nvcc"
    return modules[0]


def cuobjdump(*arguments):
    (program,) = PACKAGES.glob("nvidia/*/bin/cuobjdump")
    text = run(program, "-arch", "sm_90", *arguments, PATH=f"{program.parent}:{os.environ['PATH']}")
    return subprocess.check_output("c++filt", input=text, text=True)


def main_kernels(text):
    """Return each one's part of the text. Float64 is for checking gradients, and not tuned."""
    parts = dict(re.findall(r"Function :? ?(.*)\n((?:(?!.*Function).*\n)*)", text))
    main = {
        k: v
        for k, v in parts.items()
        if re.search(
            r"(Tile|Terms|Rotary|CacheWrite|Attend|MergeParts|(Norm|Cache|Activation|Sample)Kernel)<(?!double)",
            k,
        )
    }
    assert len(main) == MAIN_KERNELS
    return main


def test_sm_90_moves_16_bytes_at_once(nvidia_module):
    for name, code in main_kernels(cuobjdump("-sass", nvidia_module)).items():
        tile = re.search(r"Tile<[^,]*, (\d)", name)
        packs = int(tile[1]) if tile else 1
        assert len(re.findall(r"(LDG|LDGSTS)\.E\S*\.128", code)) >= packs, name
        assert code.count("STG.E.128") >= packs or "SampleKernel" in name, name
        assert not re.search(r"\b(LDL|STL)\b", code), name


def test_sm_90_spills_no_registers(nvidia_module):
    for name, usage in main_kernels(cuobjdump("-res-usage", nvidia_module)).items():
        assert re.search(r"STACK:0 .*LOCAL:0", usage), name


def test_16_bit_attention_is_on_tensor_cores(nvidia_module):
    kernels = main_kernels(cuobjdump("-sass", nvidia_module))
    attention = {name: code for name, code in kernels.items() if "Attend<" in name}
    assert len(attention) == 18
    for name, code in attention.items():
        assert ("HMMA.16816.F32" in code) == ("LDSM" in code) == ("<float" not in name), name


CUBLAS_ABI = """
#include <cublas_v2.h>
#include "backends/gpu/vendors/cublas_like.h"
using B = ferrule::gpu::CublasLike;
static_assert(B::kPlain == CUBLAS_OP_N && B::kTransposed == CUBLAS_OP_T);
static_assert(B::kF32 == CUDA_R_32F && B::kF16 == CUDA_R_16F && B::kBf16 == CUDA_R_16BF);
static_assert(B::kComputeInF32 == CUBLAS_COMPUTE_32F);
static_assert(B::kDefaultAlgorithm == CUBLAS_GEMM_DEFAULT);
static_assert(B::kNoRoundedPartialSums == CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
cublasStatus_t (*gemm)(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                       const void*, const void*, cudaDataType, int, const void*, cudaDataType, int,
                       const void*, void*, cudaDataType, int, cublasComputeType_t,
                       cublasGemmAlgo_t) = cublasGemmEx;
"""


def test_the_module_can_find_cublas_and_describes_it_rightly(nvidia_module, tmp_path):
    (tmp_path / "abi.cc").write_text(CUBLAS_ABI)
    includes = (f"-I{ROOT / folder}" for folder in ("include", "src"))
    run("nvcc", "-std=c++17", *includes, "-c", tmp_path / "abi.cc", "-o", tmp_path / "abi.o")
    folder = re.search(r"RUNPATH.*\[([^]:]*)", run("readelf", "-d", nvidia_module))[1]
    major = re.search(r"release (\d+)", run("nvcc", "--version"))[1]
    symbols = run("nm", "--dynamic", "--defined-only", f"{folder}/libcublas.so.{major}")
    for name in ("Create_v2", "SetMathMode", "SetStream_v2", "SetWorkspace_v2", "GemmEx"):
        assert re.search(rf" cublas{name}\b", symbols), name


def test_the_nvidia_build_needs_no_driver_or_toolkit(nvidia_module):
    for library in [
        nvidia_module,
        *PACKAGES.glob("ferrule/lib/*.so*"),
        *PACKAGES.glob("ferrule/*.so"),
    ]:
        assert not re.search(r"NEEDED.*\[lib(cu|nv)", run("readelf", "-d", library))
    code = "import ferrule, numpy; print(ferrule.softmax(numpy.zeros(2)))"
    code += "; print(open('/proc/self/maps').read())"
    output = run(sys.executable, "-c", code)
    assert output.startswith("[0.5 0.5]")
    assert "cuda" not in output
    info = run(sys.executable, "-m", "ferrule", "info", CUDA_VISIBLE_DEVICES="")
    assert "cpu, cuda: found no GPU" in info


def test_hip_compiles_every_kernel_for_64_lanes():
    module = ROOT / f"build/hip/ferrule/libferrule_hip-{ferrule.__version__}.so"
    metadata = module.read_bytes()  # MessagePack, in which a small number is one byte.
    lanes = re.findall(rb"\.wavefront_size(.)", metadata)
    assert len(lanes) > MAIN_KERNELS
    assert set(lanes) == {bytes([64])}
    assert "ferrule_backend_table" in run("nm", "--dynamic", "--defined-only", module)


# Each of these is in MetaX's public sources, with either prefix.
METAX_RUNTIME = """DeviceSynchronize ErrorMemoryAllocation Error_t FreeAsync GetDevice
GetDeviceCount GetErrorString GetLastError MallocAsync SetDevice Stream_t Success"""
METAX_EXTRAS = """
#define __float2bfloat16 hip_bfloat16
hipError_t PREFIXMallocHost(void**, size_t);
template <class T, class Mask> __device__ T __shfl_xor_sync(Mask, T value, int lanes) {
  static_assert(sizeof(Mask) == 8, "a mask has 64 lanes");
  return __shfl_xor(value, lanes);
}
"""
STAND_IN_COMPILER = """#!/bin/bash
set -e
[ "$1 $2" = "-x LANGUAGE" ]
object=${@: -1}
clang++-15 -x hip --offload-arch=gfx90a --rocm-path=/usr --hip-version=5.2.3 -nogpulib \\
  -fsyntax-only -Wno-unused-command-line-argument "${@:3:$#-4}"
cc -x c -c /dev/null -o "$object"
"""


@pytest.mark.parametrize(
    ("prefix", "language", "compiler"),
    [("mc", "maca", "mxgpu_llvm/bin/mxcc"), ("hc", "hpcc", "htgpu_llvm/bin/htcc")],
)
def test_metax_with_a_stand_in_toolkit(tmp_path, prefix, language, compiler):
    """HIP under MetaX's names. It shows that the header and the CMake hold together, no more."""
    names = "".join(f"#define {prefix}{name} hip{name}\n" for name in METAX_RUNTIME.split())
    runtime = f"#include <hip/hip_runtime.h>\n{names}{METAX_EXTRAS.replace('PREFIX', prefix)}"
    for name, text in {
        compiler: STAND_IN_COMPILER.replace("LANGUAGE", language),
        f"include/{prefix}r/{prefix}_runtime.h": runtime,
        f"include/{language}_fp16.h": "#include <hip/hip_fp16.h>\n",
        f"include/{language}_bfloat16.h": "#include <hip/hip_bfloat16.h>\n",
        f"lib/lib{prefix}runtime.so": "/* An empty linker script. */",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / compiler).chmod(0o755)

    build = tmp_path / "build"
    configure = ("cmake", "-S", ROOT, "-B", build, "-GNinja", "-DFERRULE_WERROR=ON")
    assert "GPU back end: metax" in run(*configure, MACA_PATH=str(tmp_path))
    run("cmake", "--build", build, "--target", "ferrule_gpu")
    assert list(build.glob("ferrule/libferrule_metax-*.so"))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("OFF", "GPU back end: none"),
        ("None", "GPU back end: none"),
        ("metax", "no working toolkit for it was found"),
        ("cuda", "expected nvidia, metax, hip"),
    ],
)
def test_the_switch(tmp_path, value, words):
    command = ["cmake", "-S", ROOT, "-B", tmp_path, f"-DFERRULE_GPU={value}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert words in " ".join((result.stdout + result.stderr).split())
    assert (result.returncode == 0) == words.endswith("none")
