"""Build Ferrule for this machine's GPU, check it and time it, and write one report.

It runs in the Python whose PyTorch uses the GPU, and installs nothing into that Python.
"""

import argparse
import importlib.util
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build/gpu-check"
REPORT = WORK / "report.md"
SITE = WORK / "site"
# Pure Python, so that the folder can be carried to a machine with another Python.
PURE = ROOT / ".deps/gpu-check"
PURE_PACKAGES = ["scikit-build-core>=1.2", "nanobind>=3.1,<4", "pytest", "tqdm"]
# Only what the machine lacks.
BINARY = ROOT / ".deps" / f"gpu-check-{sys.implementation.cache_tag}"

VARIABLES = {
    "PYTHONPATH": f"{SITE}:{PURE}:{BINARY}:{os.environ.get('PYTHONPATH', '')}".rstrip(":"),
    "PATH": f"{BINARY / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}",
    "TQDM_DISABLE": "1",
}
# An editable installation would otherwise be imported in place of the one under test.
HIDE_EDITABLE = """import sys
sys.meta_path[:] = [f for f in sys.meta_path if "ferrule" not in type(f).__module__]
"""

FERRULE = [sys.executable, "-m", "ferrule"]
CORES = len(os.sched_getaffinity(0))
# Seconds from the start by which each phase is stopped, with 16 cores or more.
DEADLINES = {"build": 180, "checks": 260, "bench": 460}
DESCRIBE_GPU = """
import torch
print("PyTorch", torch.__version__)
if not torch.cuda.is_available():
    raise SystemExit("PyTorch finds no GPU")
for index in range(torch.cuda.device_count()):
    print(torch.cuda.get_device_properties(index))
"""


@dataclass
class Step:
    name: str
    command: Sequence[str | Path]
    variables: dict[str, str] = field(default_factory=dict)
    reserved: float = 0  # Seconds that the benchmarks before this one must leave to it.
    prepares: bool = False  # It only saves a later step time, so what it finds does not count.
    verdict: str = "not run"
    seconds: float = 0
    output: str = ""

    def run(self, seconds_left: float) -> bool:
        start = time.monotonic()
        try:
            process = subprocess.Popen(
                self.command,
                cwd=ROOT,
                env=os.environ | VARIABLES | self.variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            self.verdict, self.output = "FAILED", str(error)
        else:
            self._wait(process, seconds_left)
        if self.prepares:
            self.verdict, self.output = "done" if self.verdict == "passed" else "unfinished", ""
        self.seconds = time.monotonic() - start
        print(f"{self.name}: {self.verdict} ({self.seconds:.0f} s)", flush=True)
        return self.verdict == "passed"

    def _wait(self, process: subprocess.Popen[str], seconds_left: float) -> None:
        try:
            self.output = process.communicate(timeout=max(seconds_left, 1))[0]
            self.verdict = "passed" if process.returncode == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            self.verdict = "FAILED: out of time"
            os.killpg(process.pid, signal.SIGINT)  # It then prints what it has so far.
            try:
                self.output = process.communicate(timeout=5)[0]
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                self.output = process.communicate()[0]


def fetch(to_carry: bool) -> None:
    """Get what is missing here, or with `to_carry` also what another machine might lack."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet"]
    has_pure = subprocess.run(
        [*pip, "--dry-run", "--no-index", *PURE_PACKAGES], capture_output=True
    )
    if not (PURE / "complete").exists() and (to_carry or has_pure.returncode != 0):
        subprocess.run([*pip, "--upgrade", "--target", PURE, *PURE_PACKAGES], check=True)
        (PURE / "complete").touch()

    sys.path.append(str(BINARY))
    modules = {"numpy": "numpy", "ml_dtypes": "ml_dtypes"}
    if not (any(ROOT.glob(".deps/*/hwy")) and any(ROOT.glob(".deps/dlpack"))):
        modules["rattler"] = "py-rattler>=0.30,<0.31"
    missing = [spec for name, spec in modules.items() if not importlib.util.find_spec(name)]
    missing += [
        name for name in ("cmake", "ninja") if not shutil.which(name, path=VARIABLES["PATH"])
    ]
    if missing:
        subprocess.run([*pip, "--upgrade", "--no-deps", "--target", BINARY, *missing], check=True)
    if to_carry:  # Configuring fetches Highway and DLPack.
        options = [
            "-DFERRULE_PYTHON=ON",
            "-DFERRULE_GPU=none",
            f"-DPython_EXECUTABLE={sys.executable}",
        ]
        configure = ["cmake", "--fresh", "-S", str(ROOT), "-B", str(WORK / "fetch"), *options]
        subprocess.run(configure, env=os.environ | VARIABLES, check=True, stdout=subprocess.DEVNULL)


def build_step(wheel: Path | None) -> Step:
    shutil.rmtree(SITE, ignore_errors=True)
    SITE.mkdir(parents=True)
    (SITE / "sitecustomize.py").write_text(HIDE_EDITABLE)
    options = ["--no-index", "--no-deps", "--no-build-isolation", f"-Cbuild-dir={WORK / 'build'}"]
    install = [sys.executable, "-m", "pip", "install", *options, "--target", str(SITE)]
    return Step("build", [*install, wheel.absolute() if wheel else "."])


def check_steps(device: str) -> list[Step]:
    """Steps that may run at the same time."""
    check = [*FERRULE, "check", "--device", device]
    tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    hardware = "tests/gpu/test_hardware.py"
    steps = [
        Step("installation", [*FERRULE, "info"]),
        Step("streams, graphs and a random model", [*tests, "tests/gpu/test_calls.py", hardware]),
        Step("a pretrained model, if online", [*tests, "-rs", "-m", "full", hardware]),
        *(Step(f"cases {k}/6", [*check, "--part", f"{k}/6"]) for k in range(1, 7)),
        *(Step(f"large cases {k}/4", [*check, "--large", "--part", f"{k}/4"]) for k in range(1, 5)),
    ]
    for tool, part in [("memcheck", "1/19"), ("racecheck", "2/61"), ("synccheck", "3/61")]:
        options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=ferrule"]
        command = ["compute-sanitizer", *options, *check, "--part", part]
        step = Step(tool, command, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
        if not shutil.which("compute-sanitizer"):
            step.verdict = "left out: no compute-sanitizer"
        steps.append(step)
    # FlashInfer compiles each kernel on first use, which would take all of the benchmarks' time.
    if importlib.util.find_spec("flashinfer"):
        bench = ["nice", *FERRULE, "bench", "--device", device, "--skip", "torch_compile"]
        steps += [
            Step(f"compiling FlashInfer: {words}", [*bench, *words.split()], prepares=True)
            for words in (
                "paged_attention --match decode",
                "paged_attention --match prefill",
                "sample fused_add_rms_norm rms_norm layer_norm silu_and_mul gelu_and_mul",
            )
        ]
    return steps


def bench_steps(device: str) -> list[Step]:
    """Several, so that a fault on the GPU costs only that one's figures."""
    gradients = (
        "softmax_backward log_softmax_backward causal_softmax_backward softmax_dropout_backward "
        "rms_norm_backward layer_norm_backward"
    )
    groups = [
        ("attention", 30, "paged_attention"),
        ("sample and linear", 15, "sample linear"),
        ("rotary and cache", 25, "rope_and_cache rotary_embedding reshape_and_cache_flash"),
        ("norms", 20, "fused_add_rms_norm rms_norm layer_norm"),
        ("activations", 20, "silu_and_mul gelu_and_mul gelu"),
        ("dropout and causal", 25, "softmax_dropout causal_softmax"),
        ("gradients", 15, gradients),
        ("softmax", 50, "softmax log_softmax"),
    ]
    bench = [*FERRULE, "bench", "--device", device]
    return [
        Step(f"speed of {title}", [*bench, *names.split()], reserved=seconds)
        for title, seconds, names in groups
    ]


def write_report(steps: Sequence[Step], path: Path) -> None:
    lines = [
        "# Ferrule GPU check",
        "",
        f"{platform.platform()}, Python {platform.python_version()}, {CORES} cores",
    ]
    lines += ["", "| Step | Result | Seconds |", "| --- | --- | --: |"]
    lines += [f"| {step.name} | {step.verdict} | {step.seconds:.0f} |" for step in steps]
    for step in steps:
        if step.output:
            command = shlex.join(map(str, step.command)).splitlines()[0]
            # Indented, so that whatever a step printed stays text.
            block = [f"    {line}" for line in [f"$ {command}", *step.output.splitlines()]]
            lines += ["", f"## {step.name}", "", *block]
    text = "\n".join(lines).replace(str(ROOT), ".").replace(f"{Path.home()}/", "~/")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n")


def run_all(build: Step, checks: Sequence[Step], benches: Sequence[Step]) -> None:
    start = time.monotonic()

    def left(phase: str) -> float:
        return DEADLINES[phase] * max(1, 16 / CORES) - (time.monotonic() - start)

    if not build.run(left("build")):
        return
    with ThreadPoolExecutor(CORES) as pool:
        waiting = [step for step in checks if step.verdict == "not run"]
        list(pool.map(lambda step: step.run(left("checks")), waiting))
    for index, step in enumerate(benches):
        step.run(left("bench") - sum(later.reserved for later in benches[index + 1 :]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--fetch-only", action="store_true", help="prepare for a machine with no network"
    )
    parser.add_argument("--wheel", type=Path, help="check this, in place of a new build")
    parser.add_argument("--rehearse", action="store_true", help="run the same steps on the CPU")
    options = parser.parse_args()
    if options.fetch_only:
        fetch(to_carry=True)
        return 0

    device = "cpu" if options.rehearse else "cuda"
    gpu = Step("GPU", [sys.executable, "-c", DESCRIBE_GPU])
    steps = [gpu]
    if gpu.run(120) or options.rehearse:
        try:
            fetch(to_carry=False)
        except subprocess.CalledProcessError:
            print(
                "Could not fetch the build's tools. With no network, carry what make gpu-deps gets."
            )
        revision = Step("revision", ["sh", "-c", "git describe --always --dirty || true"])
        revision.run(10)
        build, checks, benches = build_step(options.wheel), check_steps(device), bench_steps(device)
        steps += [revision, build, *checks, *benches]
        run_all(build, checks, benches)
    else:
        print(f"No GPU to check, as seen from {sys.executable}: {gpu.output.splitlines()[-1]}")
        print("It needs a GPU and its vendor's PyTorch: make gpu-check PYTHON=that/python")
    write_report(steps, REPORT)
    failed = [step.name for step in steps if step.verdict.startswith("FAILED")]
    print(f"Failed: {', '.join(failed)}." if failed else "All passed.", f"The report is {REPORT}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
