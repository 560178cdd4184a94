"""What users install, used from outside the checkout, and the examples."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pkgconf
import pytest

ROOT = Path(__file__).parent.parent
SOFTMAX_OUTPUT = "0.0900 0.2447 0.6652\n0.3333 0.3333 0.3333\n"
LICENCES = {
    "lib/ferrule/libhwy.LICENSE": "Apache License",
    "licenses/dlpack": "Apache License",
    "licenses/nanobind": "Redistribution and use",
    "licenses/robin-map": "MIT License",
}


def run(*command, cwd=None, **environment):
    return subprocess.check_output(command, text=True, cwd=cwd, env=os.environ | environment)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", ROOT / "build/release", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_find_package(prefix, tmp_path):
    source = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    run("cmake", "-S", source, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    assert run(tmp_path / "softmax_c") == SOFTMAX_OUTPUT
    assert run(tmp_path / "decode_step") == "key cache: 0 0 0 0 -7 -8 5 6\n"


def test_pkg_config(prefix, tmp_path):
    query = (pkgconf.get_executable(), "--cflags", "--libs", "ferrule")
    flags = shlex.split(run(*query, PKG_CONFIG_PATH=str(prefix / "lib/pkgconfig")))
    strict = ["-std=c23", "-pedantic", "-Wall", "-Werror"]
    run("cc", *strict, ROOT / "examples/softmax.c", *flags, "-o", tmp_path / "softmax")
    assert run(tmp_path / "softmax", LD_LIBRARY_PATH=str(prefix / "lib")) == SOFTMAX_OUTPUT


@pytest.mark.parametrize(
    ("header", "language", "standard"), [("ferrule.h", "c", "c99"), ("ferrule.hpp", "c++", "c++20")]
)
def test_a_header_serves_older_callers(prefix, header, language, standard):
    options = [f"-std={standard}", "-pedantic-errors", "-fsyntax-only", f"-I{prefix}/include"]
    run("cc", *options, f"-x{language}", "-include", f"ferrule/{header}", os.devnull)


def test_the_library_exports_its_header_and_links_no_openmp(prefix):
    library = prefix / "lib/libferrule.so"
    exported = run("nm", "--dynamic", "--defined-only", "--just-symbols", library).split()
    header = (prefix / "include/ferrule/ferrule.h").read_text()
    assert set(exported) == set(re.findall(r"FERRULE_API [^(]*?(ferrule_\w+)\(", header))
    dynamic = run("readelf", "-d", library)
    assert "Library soname: [libferrule.so.0]" in dynamic
    assert "omp" not in " ".join(re.findall(r"NEEDED.*", dynamic))


def test_demo():
    assert run(sys.executable, ROOT / "examples/attention_step.py").endswith("match float64.\n")


@pytest.mark.parametrize(
    ("page", "needs_hub"),
    [
        ("README.md", False),
        ("docs/operators.md", False),
        pytest.param("README.md", True, marks=pytest.mark.full),
        pytest.param("docs/transformers.md", True, marks=pytest.mark.full),
    ],
)
def test_python_in_the_docs_runs(page, needs_hub):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    snippets = [snippet for snippet in snippets if ("from_pretrained" in snippet) == needs_hub]
    assert snippets
    run(sys.executable, "-c", "\n".join(snippets))


@pytest.mark.full
def test_a_pretrained_models_attention():
    output = run(sys.executable, ROOT / "examples/model_attention.py")
    assert output.endswith("Ferrule matches the model.\n")


@pytest.mark.full
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_pip_install(kind, tmp_path, monkeypatch):
    if kind != "wheel":  # Compiling for the GPU once is enough.
        monkeypatch.setenv("FERRULE_GPU", "none")
    source = f"git+file://{ROOT}"
    if kind != "git":
        run(sys.executable, "-m", "build", f"--{kind}", "--outdir", tmp_path / "dist", ROOT)
        (source,) = (tmp_path / "dist").iterdir()
    if kind == "wheel":
        run("auditwheel", "repair", "--wheel-dir", tmp_path / "repaired", source)
        (source,) = (tmp_path / "repaired").glob("ferrule-*manylinux*.whl")
        with zipfile.ZipFile(source) as wheel:
            for name, words in LICENCES.items():
                assert words in wheel.read(f"ferrule/{name}").decode()
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(tmp_path / "venv/bin/pip", "install", "--no-cache-dir", source, cwd=tmp_path)

    part = "1/1" if kind == "wheel" else "1/20"
    report = run(tmp_path / "venv/bin/ferrule", "check", "--part", part, cwd=tmp_path)
    assert report.endswith(" 0 failed\n")
    maps = "import ferrule; print(open('/proc/self/maps').read())"
    loaded = run(tmp_path / "venv/bin/python", "-c", maps, cwd=tmp_path)
    assert "libhwy" in loaded
    assert str(ROOT) not in loaded
