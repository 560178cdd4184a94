import dataclasses
import json
import re
import subprocess
import sys
from functools import partial

import pytest

import ferrule
from ferrule._bench import sweep
from ferrule._cli import main
from ferrule._specs import SPECS
from ferrule._specs.draw import Draw
from ferrule._specs.spec import verify

WITHOUT_SLOW_PEERS = ["--skip", "torch_compile", "--skip", "onednn"]


def test_info():
    output = subprocess.check_output([sys.executable, "-m", "ferrule", "info"], text=True)
    fields = dict(map(str.strip, line.split(":", 1)) for line in output.splitlines())
    assert fields["back ends"].startswith(", ".join(ferrule.backends()))
    assert fields["SIMD target"] == ferrule.cpu_target()
    assert int(fields["threads"]) == ferrule.num_threads()


def test_check_passes_and_can_fail(monkeypatch, capsys):
    spec = SPECS["causal_softmax"]
    few = dataclasses.replace(spec, cases=lambda: list(spec.cases())[:3])
    monkeypatch.setitem(SPECS, spec.name, few)
    assert main(["check", spec.name]) == 0
    assert capsys.readouterr().out.endswith("3 passed, 0 failed\n")

    monkeypatch.setattr(ferrule, spec.name, ferrule.softmax)
    assert main(["check", spec.name]) == 1
    assert "elements are wrong" in capsys.readouterr().out


def test_bench_as_json_and_plot(tmp_path, capsys):
    plot = tmp_path / "speed plot.png"
    options = ["--match", "[512,512] f32", "--json", "--plot", str(plot), *WITHOUT_SLOW_PEERS]
    assert main(["bench", "softmax", *options]) == 0
    captured = capsys.readouterr()
    (result,) = json.loads(captured.out)["results"]
    assert set(result["peers"]) == {"torch", "onnxruntime"}
    assert result["speedup"] == min(result["peers"].values()) / max(result["ferrule"].values())
    assert result["limit"] > 0
    assert "[512,512] f32" in captured.err
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("operator", "match"),
    [
        ("causal_softmax", "[32,5,1001] bf16"),
        ("softmax_dropout", "[8,23,23] f16"),
        ("rotary_embedding", "[37] [14,2] 64 f32"),
        ("reshape_and_cache_flash", "[64,8,128] bf16"),
        ("rope_and_cache", "rope [37,2,64] 4 f32"),
        ("fused_add_rms_norm", "add_norm [512,576] bf16"),
        ("silu_and_mul", "silu_and_mul [1,1536] f16"),
        ("linear", "[1] 3072 576 bf16"),
        ("paged_attention", "1 [128] [32,8] 128 f32"),
        ("paged_attention", "[77,77,77,77] [77,77,77,77] [12,12] 64 bf16"),
    ],
)
def test_bench_as_table(operator, match, capsys):
    assert main(["bench", operator, "--match", match, *WITHOUT_SLOW_PEERS]) == 0
    table = capsys.readouterr().out
    assert f"| {match} " in table
    assert "Over torch, 1 of 1" in table


def test_a_sweep_lists_the_worst_first_and_repeats_from_its_seed(monkeypatch, capsys):
    monkeypatch.setattr(sweep, "Draw", partial(Draw, most_elements=3000))
    options = ["bench", "log_softmax", "--count", "3", *WITHOUT_SLOW_PEERS]
    assert main([*options, "--seed", "7"]) == 0
    table, messages = capsys.readouterr()
    assert "--seed 7" in messages
    rows = re.findall(r"^\| log_softmax (\[.*?) +\| +(\w+) \|.* ([\d.]+)x \|", table, re.MULTILINE)
    ratios = [float(row[2]) for row in rows]
    assert ratios == sorted(ratios)

    assert main([*options, "--seed", "7", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [result["route"] for result in results] == ["", "autograd", ""]
    assert {result["case"] for result in results} == {row[0] for row in rows}


@pytest.mark.full
def test_a_sweep_has_a_peer_for_every_operator_and_route(monkeypatch, capsys):
    monkeypatch.setattr(sweep, "Draw", partial(Draw, most_elements=3000))
    assert main(["bench", "--seed", "1", "--count", "4", "--json", "--skip", "onednn"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    raced = {(result["operator"], result["route"]) for result in results if result["peers"]}
    assert raced == {(result["operator"], result["route"]) for result in results}
    assert {route for _, route in raced} == {"", "autograd", "compiled"}


@pytest.mark.parametrize("name", SPECS)
def test_drawn_cases_pass(name):
    for number in range(25):
        verify(SPECS[name], SPECS[name].draw(Draw(str(number), most_elements=30000)))


def test_bench_with_no_peer_installed(monkeypatch, tmp_path, capsys):
    for peer in ("torch", "torch_compile", "onnxruntime", "onednn", "transformers"):
        monkeypatch.setitem(sys.modules, f"ferrule._bench.peer_{peer}", None)
    plot = tmp_path / "plot.svg"
    assert main(["bench", "softmax", "--match", "[512,512] f16", "--plot", str(plot)]) == 0
    captured = capsys.readouterr()
    assert "Leaving out torch" in captured.err
    assert "%" in captured.out
    assert plot.exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["check", "sofmax"], "'sofmax' is not one of softmax"),
        (["check", "--device", "gpu"], "'gpu' is not cpu, cuda, cuda:N, npu or npu:N"),
        (["check", "--part", "5/4"], "'5/4' is not K/N"),
        (["bench", "--threads", "0"], "'0' is not a number from 1"),
        (["bench", "--sweep", "--count", "many"], "'many' is not a number from 1"),
        (["bench", "--match", "nothing"], "no case has 'nothing'"),
        (["bench", "--plot", "plot.txt"], "does not end in .png"),
        (["bench", "--plot", "missing/plot.png"], "no folder 'missing'"),
    ],
)
def test_bad_options(arguments, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert words in capsys.readouterr().err
