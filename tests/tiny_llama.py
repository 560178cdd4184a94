"""A random two-layer checkpoint, and the example's model on it, on any device beside the CPU.

Only saving it needs more than NumPy and PyTorch.
"""

import importlib
import inspect
import sys
import zlib
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from ferrule._specs import SPECS
from ferrule._specs.arena import DTYPES
from ferrule._specs.mirror import as_array
from ferrule._specs.spec import call_directly

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.insert(0, str(EXAMPLES))
devices, engine, llama_model = map(importlib.import_module, ("devices", "engine", "llama_model"))

TINY = {
    "vocab_size": 90,
    "hidden_size": 60,
    "intermediate_size": 77,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 128,
    "eos_token_id": None,
}
# Each step's new tokens, by sequence. They cross pages while decoding, a prompt arrives beside
# decoding, and sequences end from the front, so that the others change rows.
STEPS = [{0: 14, 1: 31}, {0: 1, 1: 1}, {0: 1, 1: 1, 2: 3}, {0: 1, 1: 1, 2: 1}, {1: 1, 2: 1}, {2: 1}]
DECODE_STEPS = sum(max(step.values()) == 1 for step in STEPS)


def random_weight(name, shape):
    """Values that bfloat16 holds exactly, so that every type runs the same model."""
    noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    mean = float("norm" in name)
    scale = 1.5 * shape[1] ** -0.5 if len(shape) == 2 else 0.3
    return (mean + scale * noise).astype(DTYPES["bf16"]).astype(np.float32)


def save_tiny(folder, family="llama", dtype=torch.float32, shard="1GB", **settings):
    import tokenizers
    import transformers

    config = transformers.AutoConfig.for_model(family, **TINY | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data = torch.from_numpy(random_weight(name, parameter.shape))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    words = {f"t{i}": i for i in range(config.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def random_model(device, dtype, **settings):
    """What the example reads from `save_tiny`'s folder."""
    config = TINY | {"model_type": "llama"} | settings
    model = llama_model.Model(config, device)
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    shapes = {
        **dict.fromkeys(["embed_tokens", "lm_head"], (vocabulary, hidden)),
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm", "norm"], (hidden,)),
        **dict.fromkeys(["k_proj", "v_proj"], (keys, hidden)),
        **dict.fromkeys(["gate_proj", "up_proj"], (model.mlp_size, hidden)),
        "q_proj": (queries, hidden),
        "o_proj": (hidden, queries),
        "down_proj": (hidden, model.mlp_size),
    }

    def take(*names):
        parts = [random_weight(name, shapes[name.split(".")[-2]]) for name in names]
        return np.concatenate(parts).astype(DTYPES[dtype])

    model.load(SimpleNamespace(dtype=DTYPES[dtype], left={}, take=take))
    return model


@contextmanager
def calls_through(execute):
    """Send each of the model's operator calls to `execute(spec, arguments)`."""

    def call(spec, *positional, **named):
        return execute(spec, inspect.signature(spec.function).bind(*positional, **named).arguments)

    operators = SimpleNamespace(**{name: partial(call, spec) for name, spec in SPECS.items()})
    with mock.patch.object(engine, "ferrule", operators):
        yield


def run_steps(device, dtype, execute=call_directly, **settings):
    """Return the logits of every step. Its tokens are fixed, so that a near tie changes nothing."""
    sampled = {}  # Whether a call is made or replayed, this is where its logits are.

    def watching(spec, arguments):
        if spec.name == "sample":
            sampled["now"] = arguments["logits"]
        return execute(spec, arguments)

    rng, rows = np.random.default_rng(0), []
    with calls_through(watching):
        model = random_model(device, dtype, **settings)
        batch = engine.Batch(model, [17, 35, 6])
        captured = sampled.pop("now", None)
        for step in STEPS:
            chosen = batch.step({i: rng.integers(90, size=n).tolist() for i, n in step.items()})
            logits = sampled.pop("now", captured)[: len(step)]
            rows.append((as_array(logits) if torch.is_tensor(logits) else logits).astype(float))
            assert chosen == dict(zip(step, rows[-1].argmax(-1), strict=True))
    return np.concatenate(rows)


def assert_matches_the_cpu(device, dtype, execute=call_directly, **settings):
    """In f32 closely. In bf16, no further from the f32 model than twice the CPU's bf16 is."""
    exact = run_steps(devices.Device(), "f32", **settings)

    def worst_error(logits):
        return np.max(np.linalg.norm(logits - exact, axis=-1) / np.linalg.norm(exact, axis=-1))

    allowed = 1e-5
    if dtype != "f32":
        allowed = 2 * worst_error(run_steps(devices.Device(), dtype, **settings))
    assert worst_error(run_steps(device, dtype, execute, **settings)) <= allowed < 0.1


def assert_draws_afresh(device, execute=call_directly):
    """At this temperature all tokens are as likely, so a repeated draw is a repeated token."""
    with calls_through(execute):
        steps = list(engine.generate(random_model(device, "f32"), [[1], [1]], (), 30, 1e6))
    first, second = ([chosen[row] for chosen in steps] for row in (0, 1))
    assert first != second
    assert min(len(set(first)), len(set(second))) > 12  # About 26 are expected.
