"""examples/generate.py, beside transformers, and its graph replay as far as a CPU shows it."""

import json
import subprocess
import sys
from argparse import ArgumentTypeError

import pytest
import tokenizers
import torch
import transformers

from stand_in_graph import gpu_on_the_host
from tiny_llama import (
    DECODE_STEPS,
    EXAMPLES,
    assert_draws_afresh,
    assert_matches_the_cpu,
    calls_through,
    devices,
    engine,
    random_model,
    save_tiny,
)

WITHOUT_PYTORCH = (
    "import runpy, sys; sys.modules['torch'] = None; sys.path.insert(0, sys.argv.pop(1));"
    "runpy.run_module('generate', run_name='__main__')"
)
PROMPTS = ["t5 t9 t2", " ".join(f"t{7 * i % 90}" for i in range(41)), "t11"]
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def generate(*arguments):
    command = [sys.executable, "-c", WITHOUT_PYTORCH, EXAMPLES, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def continuations(name, tokenizer, prompts, count):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for prompt in prompts:
        tokens = tokenizer.encode(prompt).ids
        whole = model.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)[
            0
        ].tolist()
        if whole[-1] == model.generation_config.eos_token_id:
            whole.pop()
        yield tokenizer.decode(whole).removeprefix(tokenizer.decode(tokens))


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": True, "dtype": torch.bfloat16, "eos_token_id": 33},
        {
            "attention_bias": True,
            "mlp_bias": True,
            "head_dim": 16,
            "rope_scaling": LLAMA3,
            "shard": "50KB",
        },
        {"family": "mistral", "sliding_window": 9, "dtype": torch.float16},
        {"family": "qwen2", "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ],
)
def test_a_tiny_checkpoint_gives_transformers_tokens(tmp_path, settings):
    tokenizer = save_tiny(tmp_path, **settings)
    run = generate(tmp_path, *PROMPTS, "--max-tokens", 30, "--dtype", "float32")
    assert run.stdout == "\n\n".join(continuations(tmp_path, tokenizer, PROMPTS, 30)) + "\n"
    assert "tokens/s" in run.stderr


def test_temperature_draws_afresh_in_bfloat16(tmp_path):
    save_tiny(tmp_path)
    run = generate(tmp_path, "t1", "t1", "--temperature", 5, "--dtype", "bfloat16")
    first, second = run.stdout.strip("\n").split("\n\n")
    assert first != second
    assert len(first.split()) == 64


@pytest.mark.parametrize(
    ("changes", "prompt", "words"),
    [
        ({"hidden_act": "gelu"}, "t1", "hidden_act is 'gelu'"),
        ({"model_type": "gemma2"}, "t1", "model_type is 'gemma2'"),
        ({"rope_scaling": {"type": "yarn"}}, "t1", "rope_scaling has rope_type 'yarn'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "t1", "partial_rotary_factor is 0.5"),
        ({"quantization_config": {"bits": 4}}, "t1", "quantization_config is"),
        ({"num_hidden_layers": 1}, "t1", "the weight model.layers.1."),
        ({"num_hidden_layers": 3}, "t1", "has no 'model.layers.2."),
        ({}, "", "a prompt is empty"),
        ({}, "t1 " * 100, "exceed max_position_embeddings, 128"),
    ],
)
def test_what_it_cannot_run_is_refused_by_name(tmp_path, changes, prompt, words):
    save_tiny(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    run = generate(tmp_path, prompt)
    assert (run.returncode, run.stdout) == (1, "")
    assert words in run.stderr
    assert "Traceback" not in run.stderr


@pytest.mark.parametrize(
    ("device", "words"),
    [("cuda", "cuda needs its vendor's PyTorch"), ("gpu", "'gpu' is not cpu, cuda, cuda:N, npu")],
)
def test_a_device_is_refused_before_the_model_is_read(device, words):
    run = generate("./missing", "t1", "--device", device)
    assert run.returncode == 2
    assert words in run.stderr


@pytest.mark.parametrize(
    ("device", "gpus", "words"),
    [
        ("cuda", 0, "no cuda: PyTorch .* finds 0 devices"),
        ("cuda:2", 2, "no cuda:2: PyTorch .* finds 2 devices"),
        ("npu", 0, "npu needs its vendor's PyTorch: .*torch_npu"),
    ],
)
def test_a_missing_device_is_named(device, gpus, words, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(ArgumentTypeError, match=words):
        devices.find_device(device)


def test_the_devices_tests_run_the_model_that_is_saved_here(tmp_path):
    prompts = [save_tiny(tmp_path).encode(prompt).ids for prompt in PROMPTS[:1]]
    steps = engine.generate(random_model(devices.Device(), "f32"), prompts, (), 20)
    run = generate(tmp_path, PROMPTS[0], "--max-tokens", 20)
    assert run.stdout.split() == [f"t{chosen[0]}" for chosen in steps]


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_one_graph_serves_every_decode_step(dtype, monkeypatch):
    gpu, execute, graphs = gpu_on_the_host(monkeypatch)
    assert_matches_the_cpu(gpu, dtype, execute)
    assert [graph.replays for graph in graphs] == [DECODE_STEPS]


def test_each_replay_draws_afresh(monkeypatch):
    gpu, execute, _ = gpu_on_the_host(monkeypatch)
    assert_draws_afresh(gpu, execute)


def test_warming_up_leaves_the_cache_alone(monkeypatch):
    gpu, execute, _ = gpu_on_the_host(monkeypatch)
    empty = gpu.empty
    monkeypatch.setattr(gpu, "empty", lambda *form: empty(*form).fill_(7))
    with calls_through(execute):
        batch = engine.Batch(random_model(gpu, "f32"), [20, 5])
    assert all((side == 7).all() for pair in batch.caches for side in pair)


@pytest.mark.parametrize("name", ["tokens", "positions", "slots", "blocks", "lengths"])
def test_the_stand_in_graph_shows_an_input_that_is_baked_in(name, monkeypatch):
    gpu, execute, _ = gpu_on_the_host(monkeypatch)
    capture = gpu.capture

    def with_a_stale_buffer(step, padding):
        stale = {name: gpu.put(padding[name])}
        return capture(lambda **buffers: step(**buffers | stale), padding)

    monkeypatch.setattr(gpu, "capture", with_a_stale_buffer)
    with pytest.raises((AssertionError, IndexError)):
        assert_matches_the_cpu(gpu, "f32", execute)


@pytest.mark.full
def test_a_pretrained_model_gives_transformers_tokens():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts = [
        "The capital of France is",
        "def fibonacci(n):",
        "Il était une fois, à Genève 🙂",
        "Count: " + "1, 2, 3, " * 60,
    ]
    tokenizer = tokenizers.Tokenizer.from_pretrained(name)
    run = generate(name, *prompts, "--dtype", "float32")
    assert run.stdout == "\n\n".join(continuations(name, tokenizer, prompts, 64)) + "\n"
