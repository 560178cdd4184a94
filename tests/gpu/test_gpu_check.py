"""What `make gpu-check` does, as far as it goes without a GPU."""

import importlib.util
import subprocess
import sys
import timeit
from pathlib import Path

import pytest
import torch

import ferrule
from ferrule._bench import load_peers, on_gpu, report
from ferrule._check import check
from ferrule._specs import SPECS
from ferrule._specs.accuracy import MismatchError
from ferrule._specs.mirror import Mirror, as_arrays, executor_on
from ferrule._specs.spec import Case

SCRIPT = Path(__file__).parents[2] / "tools/gpu_check.py"
CPU = torch.device("cpu")


@pytest.fixture
def gpu_check():
    spec = importlib.util.spec_from_file_location("gpu_check", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_with_no_gpu_it_says_so_and_fails(gpu_check, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(sys, "argv", ["gpu_check.py"])
    monkeypatch.setattr(gpu_check, "REPORT", tmp_path / "report.md")
    assert gpu_check.main() == 1
    assert "No GPU to check" in capsys.readouterr().out
    assert "| GPU | FAILED |" in (tmp_path / "report.md").read_text()


def test_a_failing_step_hides_no_later_one(gpu_check, tmp_path):
    def step(name, script):
        return gpu_check.Step(name, ["sh", "-c", script])

    checks = [step("crash", "kill -SEGV $$"), gpu_check.Step("absent", ["no-such-program"])]
    benches = [step("wrong", "echo '# not a heading'; false"), step("last", "echo measured")]
    gpu_check.run_all(step("build", "true"), checks, benches)
    hung = step("hung", "echo so far; exec sleep 600")
    hung.run(1)
    gpu_check.write_report([*checks, *benches, hung], tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text()
    assert text.count("| FAILED") == 4
    for line in ["| last | passed |", "    measured", "    # not a heading", "    so far"]:
        assert f"\n{line}" in text


def test_it_times_every_operator(gpu_check):
    steps = gpu_check.bench_steps("cuda")
    assert set(SPECS) <= {word for step in steps for word in step.command}
    deadlines = gpu_check.DEADLINES
    assert sum(step.reserved for step in steps) <= deadlines["bench"] - deadlines["checks"]


def test_a_step_that_only_prepares_cannot_fail_and_shows_no_figures(gpu_check):
    step = gpu_check.Step("warming", ["sh", "-c", "echo 5x; false"], prepares=True)
    step.run(10)
    assert (step.verdict, step.output) == ("unfinished", "")


def test_check_on_copied_tensors():
    assert check(
        [(spec, list(spec.cases())[::97]) for spec in SPECS.values()],
        executor_on(CPU),
        "copies",
    )


def test_check_on_emulated_tensors(emulated, capsys):
    def execute(spec, arguments):
        mirror = Mirror(arguments, CPU)
        on_gpu = {
            k: emulated.adopt(v) if torch.is_tensor(v) else v for k, v in mirror.arguments.items()
        }
        result = spec.function(**on_gpu)
        ferrule.synchronize()
        mirror.download()
        return as_arrays(result)

    assert check([(spec, list(spec.cases())[:60]) for spec in SPECS.values()], execute, "a GPU")
    assert "left out, as PyTorch has no negative strides" in capsys.readouterr().out


@pytest.fixture
def _host_timer(monkeypatch):
    def capture(_device, runs):
        return lambda: sum(timeit.timeit(run, number=1) for run in runs) / len(runs)

    monkeypatch.setattr(on_gpu, "capture", capture)
    monkeypatch.setattr(on_gpu, "l2_bytes", lambda _: 2**18)


def shrunk(case):
    """The same case with every large number made small."""

    def shrink(value):
        if isinstance(value, tuple):
            return tuple(map(shrink, value))
        return min(value, 8) if isinstance(value, int) else value

    options = {name: shrink(value) for name, value in case._options.items()}
    return Case(case._build, *map(shrink, case._settings), **options)


@pytest.mark.usefixtures("_host_timer")
@pytest.mark.parametrize("name", SPECS)
def test_each_benchmark_beside_pytorch(name, monkeypatch):
    monkeypatch.setattr(on_gpu, "_MOST_OVER_COPY", float("inf"))  # The host's times say nothing.
    for case in SPECS[name].gpu_benchmarks():
        peers = load_peers(["torch", "sdpa", "unfused"])
        result = on_gpu.measure(CPU, SPECS[name], shrunk(case), peers)
        assert ("torch" in result.peers) != name.endswith("norm_backward")
        assert set(result.targets) - {"FlashInfer"} <= set(result.peers)
        assert result.share_of_limit > 0


@pytest.mark.usefixtures("_host_timer")
@pytest.mark.parametrize("index", [0, 1])
def test_a_token_that_the_filters_forbid_gives_no_figure(index, monkeypatch):
    spec, peers = SPECS["sample"], load_peers(["torch"])
    case = list(spec.gpu_benchmarks())[index]
    monkeypatch.setattr(on_gpu, "_MOST_OVER_COPY", float("inf"))
    assert on_gpu.measure(CPU, spec, case, peers).peers
    monkeypatch.setattr(ferrule, spec.name, lambda logits, **_: logits.argmin(-1))
    with pytest.raises(MismatchError):
        on_gpu.measure(CPU, spec, case, peers)


def test_the_report_sets_each_target_beside_its_figure():
    targets = {"limit": 0.85, "fastest peer": 1, "torch": 1.5, "FlashInfer": 2}
    result = report.Result("sample", "case", {"torch": 2}, {"torch": 3, "Liger": 1}, 1.8, targets)
    assert (
        "| 85% of limit: 90%, met; 1.00x of fastest peer: 0.50x, MISSED; "
        "1.50x of torch: 1.50x, met; 2.00x of FlashInfer: not measured |"
    ) in report.as_table({}, [result])


@pytest.mark.usefixtures("_host_timer")
def test_a_wrong_result_or_an_impossible_time_gives_no_figure(monkeypatch):
    spec, peers = SPECS["causal_softmax"], load_peers(["torch"])
    case = shrunk(next(iter(spec.gpu_benchmarks())))
    with monkeypatch.context() as patch:
        patch.setattr(ferrule, spec.name, ferrule.softmax)
        with pytest.raises(MismatchError):
            on_gpu.measure(CPU, spec, case, peers)

    seconds = iter([1, 2, 3])  # Ferrule, the copy, PyTorch.
    monkeypatch.setattr(on_gpu, "capture", lambda *_: next(seconds).__float__)
    monkeypatch.setattr(on_gpu, "l2_bytes", lambda _: 1000)
    with pytest.raises(RuntimeError, match="beats a copy"):
        on_gpu.measure(CPU, spec, case, peers)


def test_the_command_refuses_a_gpu_that_is_not_there():
    command = [sys.executable, "-m", "ferrule", "check", "--device", "cuda"]
    run = subprocess.run(
        command, env={"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, check=False
    )
    assert run.returncode == 2
    assert b"finds no GPU" in run.stderr
