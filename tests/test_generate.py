"""examples/generate.py, beside transformers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

EXAMPLES = Path(__file__).parents[1] / "examples"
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


def save_tiny(folder, family="llama", dtype=torch.float32, shard="1GB", **settings):
    sizes = {
        "hidden_size": 60,
        "intermediate_size": 77,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
    }
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=90,
        max_position_embeddings=128,
        **sizes | {"eos_token_id": None} | settings,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in name), 0.3)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"t{i}": i for i in range(90)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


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
