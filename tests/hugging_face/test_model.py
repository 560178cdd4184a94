"""An accelerated model is still the model: to save, copy, move and edit."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import safetensors.torch
import torch
import transformers
from tiny_models import (
    FAMILIES,
    assert_close,
    assert_same_forward,
    assert_same_generation,
    generate,
    pair,
    plain_model,
    prompts,
)

import ferrule
from ferrule.transformers import accelerate


def assert_same_weights(actual, expected):
    assert list(actual.state_dict()) == list(expected.state_dict())
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", [*FAMILIES, "tied", "biases"])
def test_a_saved_model_is_the_plain_ones_files(name, tmp_path):
    plain, fast = pair(name)
    generate(fast, **prompts(3))
    files = []
    for index, model in enumerate([plain, fast]):
        model.save_pretrained(tmp_path / str(index))
        files.append({file.name: file.read_bytes() for file in (tmp_path / str(index)).iterdir()})
    assert files[0] == files[1]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "1")
    assert type(loaded) is type(plain)
    assert_same_weights(loaded, fast)
    assert_same_generation(plain, accelerate(loaded), **prompts(5))
    safetensors.torch.save_model(loaded, tmp_path / "own.safetensors")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_accelerated_and_has_weights_of_its_own(duplicate):
    plain, fast = pair("tied")
    generate(fast, **prompts(3))
    other = duplicate(fast)
    for parameter in fast.parameters():
        parameter.data.zero_()
    assert other.lm_head.weight is other.model.embed_tokens.weight
    assert_same_generation(plain, other, **prompts(5))


def other_weights(model):
    return {name: tensor.flip(0) for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.to(torch.bfloat16).to("cpu", torch.float32),
        lambda model: model.model.layers[1].self_attn.k_proj.weight.data.mul_(2),
        lambda model: setattr(weight := model.model.layers[0].mlp.up_proj.weight, "data", -weight),
        lambda model: model.load_state_dict(other_weights(model)),
        lambda model: model.load_state_dict(other_weights(model), assign=True),
        lambda model: model.resize_token_embeddings(120, mean_resizing=False),
        lambda model: model.share_memory(),
    ],
)
def test_edits_to_the_weights_count(edit):
    plain, fast = pair()
    for model in (plain, fast):
        generate(model, **prompts(3))
        edit(model)
    assert_same_weights(fast, plain)
    assert_same_generation(plain, fast, **prompts(5, 2))


@torch.no_grad()
def test_a_type_that_changes_after_the_call():
    plain, fast = pair()
    expected = plain(**prompts(5)).logits
    assert_close(fast(**prompts(5)).logits, expected)
    logits = fast.half()(**prompts(5)).logits
    torch.testing.assert_close(logits, expected.half(), rtol=0.02, atol=0.02)


def test_calling_it_twice():
    plain, fast = pair()
    kind = type(fast)
    assert accelerate(fast) is fast
    assert type(fast) is kind
    assert_same_forward(plain, fast, **prompts(5))


def test_only_that_model_changes():
    plain, fast = plain_model(), plain_model()
    classes = {kind for module in plain.modules() for kind in type(module).__mro__}
    classes |= {transformers.DynamicCache, transformers.DynamicLayer}
    before = generate(plain, **prompts(5)).logits
    members = {kind: dict(vars(kind)) for kind in classes}
    generate(accelerate(fast), **prompts(5))
    assert {kind: dict(vars(kind)) for kind in classes} == members
    assert all(map(torch.equal, generate(plain, **prompts(5)).logits, before))
    assert isinstance(fast, type(plain))
    assert repr(fast) == repr(plain)
    assert inspect.signature(fast.forward) == inspect.signature(plain.forward)


def test_a_model_is_freed_with_its_last_reference():
    fast = pair()[1]
    generate(fast, **prompts(5))
    gc.collect()
    gc.disable()
    try:
        generate(fast, **prompts(5))
        weight = weakref.ref(fast.model.layers[0].mlp.up_proj.weight)
        del fast
        assert weight() is None
    finally:
        gc.enable()


class LlamaForCausalLM(transformers.LlamaForCausalLM):
    """As remote code would have it."""


@pytest.mark.parametrize(
    "make",
    [
        lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12)),
        lambda: plain_model().model,
        lambda: LlamaForCausalLM(plain_model().config),
        lambda: "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_other_architectures_are_refused(make):
    model = make()
    before = type(model), dict(getattr(model, "__dict__", {}))
    known = "LlamaForCausalLM, MistralForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM"
    with pytest.raises(ferrule.UnsupportedError, match=f"{type(model).__name__}, .*{known}"):
        accelerate(model)
    assert (type(model), getattr(model, "__dict__", {})) == before
