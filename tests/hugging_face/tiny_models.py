"""Small random models with odd sizes, each beside its accelerated copy."""

import copy
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from unittest import mock

import torch
import transformers

from ferrule.transformers import _decoder, accelerate
from ferrule.transformers._forward import CACHE

VOCABULARY = 97
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 60,
    "intermediate_size": 77,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_hidden_layers": 3,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
LATER_LAYERS_SLIDE = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}


def scaled(kind, **settings):
    return "llama", {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **settings}}


MODELS = {
    "llama": ("llama", {}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 3}),
    "tied": (
        "llama",
        {"tie_word_embeddings": True, "num_attention_heads": 5, "num_key_value_heads": 1},
    ),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 14}),
    "mistral-sliding": (
        "mistral",
        {"sliding_window": 5, "num_attention_heads": 3, "num_key_value_heads": 3},
    ),
    "qwen2": ("qwen2", {}),
    "qwen2-sliding": ("qwen2", LATER_LAYERS_SLIDE),
    "qwen3": ("qwen3", {"head_dim": 22, "num_attention_heads": 7, "num_key_value_heads": 1}),
    "qwen3-sliding": ("qwen3", {"head_dim": 18, "attention_bias": True, **LATER_LAYERS_SLIDE}),
    "linear-rope": scaled("linear", factor=3.0),
    "yarn": scaled("yarn", factor=4.0, original_max_position_embeddings=128),
    "llama3": scaled(
        "llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=32,
    ),
    # These two change their angles in the middle of a generation.
    "dynamic-rope": ("llama", scaled("dynamic", factor=2.0)[1] | {"max_position_embeddings": 16}),
    "longrope": scaled(
        "longrope",
        factor=32.0,
        short_factor=[1.5] * 5,
        long_factor=[4.0] * 5,
        original_max_position_embeddings=16,
    ),
}
FAMILIES = ["llama", "mistral-sliding", "qwen2-sliding", "qwen3"]


def plain_model(name="llama", **changes):
    family, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(SIZES | settings | changes))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for title, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in title), 0.2)
    return model


def pair(name="llama", **changes):
    plain = plain_model(name, **changes)
    with TemporaryDirectory() as folder:  # So that its weights are mapped from a file, and packed.
        plain.save_pretrained(folder)
        return plain, accelerate(type(plain).from_pretrained(folder))


def prompts(*lengths, side="left", seed=0):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(1, VOCABULARY, (len(lengths), max(lengths)), generator=generator)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": tokens * mask, "attention_mask": mask}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def assert_same_cache(actual, expected):
    assert actual.get_seq_length() == expected.get_seq_length()
    for ours, theirs in zip(actual.layers, expected.layers, strict=True):
        assert_close((ours.keys, ours.values), (theirs.keys, theirs.values))


@contextmanager
def on_ferrule(model):
    """Fails if the model's own decoder runs, or Ferrule's does not."""
    refuse = mock.Mock(side_effect=AssertionError("the call was left to transformers"))
    own = type(model.model).__call__

    def call(module, *arguments, **options):
        return (refuse if module is model.model else own)(module, *arguments, **options)

    with (
        mock.patch.object(type(model.model), "__call__", call),
        mock.patch.object(_decoder, "paged_attention", wraps=_decoder.paged_attention) as attention,
    ):
        yield attention
    assert attention.called


def generate(model, **options):
    torch.manual_seed(1)
    defaults = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(**defaults | options)


def assert_same_generation(plain, fast, **options):
    expected = generate(plain, **options)
    with on_ferrule(fast):
        actual = generate(fast, **options)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert list(actual) == list(expected)
    assert_close((actual.logits, actual.scores), (expected.logits, expected.scores))
    if expected.get(CACHE) is not None:
        assert_same_cache(actual[CACHE], expected[CACHE])
    return actual


@torch.no_grad()
def assert_same_forward(plain, fast, *arguments, **options):
    with on_ferrule(fast):
        actual = fast(*arguments, **options)
    expected = plain(*arguments, **options)
    assert list(actual) == list(expected)
    assert_close((actual.logits, actual.loss), (expected.logits, expected.loss))
    return actual
