"""Weights that are mapped from a file move, and nothing but speed shows it."""

import copy
import multiprocessing
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from tiny_models import assert_same_generation, plain_model, prompts

from ferrule.transformers import _decoder, accelerate

load = transformers.AutoModelForCausalLM.from_pretrained


@torch.no_grad()
def products_in_a_layer(model):
    with mock.patch.object(_decoder, "linear", wraps=_decoder.linear) as linear:
        model(**prompts(1))
    return linear.call_count / len(model.model.layers)


@pytest.mark.parametrize("name", ["biases", "tied", "qwen2", "qwen3"])
def test_projections_are_joined_while_they_stay_where_they_were_put(name, tmp_path):
    plain = plain_model(name)
    plain.save_pretrained(tmp_path)
    assert products_in_a_layer(accelerate(load(tmp_path), keep_mapped=True)) == 7
    with torch.inference_mode():
        assert products_in_a_layer(accelerate(load(tmp_path))) == 4
    fast = accelerate(accelerate(load(tmp_path)))
    assert products_in_a_layer(fast) == 4
    assert_same_generation(plain, fast, **prompts(9, 4))
    assert products_in_a_layer(copy.deepcopy(fast)) == 7
    for model in (plain, fast):
        attention = model.model.layers[1].self_attn
        attention.k_proj, attention.v_proj = attention.v_proj, attention.k_proj
    assert_same_generation(plain, fast, **prompts(9, 4))


def resident_mib(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


@pytest.fixture
def wide_model(tmp_path):
    """80 MiB of weights, saved and loaded."""
    plain_model(intermediate_size=40_000).save_pretrained(tmp_path)
    return load(tmp_path)


def test_the_weights_are_never_held_twice(wide_model):
    for parameter in wide_model.parameters():
        parameter.sum()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, own_before = resident_mib("VmRSS"), resident_mib("RssAnon")
    accelerate(wide_model)
    assert resident_mib("RssAnon") > own_before + 70
    assert resident_mib("VmHWM") < before + 16


@torch.no_grad()
def test_edits_from_before_survive_in_the_model_and_in_earlier_views(wide_model):
    wide_model.model.layers[0].mlp.up_proj.weight[20_000] = 7
    views = wide_model.state_dict()
    expected = copy.deepcopy(views)
    accelerate(wide_model)
    torch.testing.assert_close([wide_model.state_dict(), views], [expected] * 2, rtol=0, atol=0)


def test_a_forked_child_has_weights_of_its_own(tmp_path):
    plain_model().save_pretrained(tmp_path)
    weight = accelerate(load(tmp_path)).lm_head.weight.data
    child = multiprocessing.get_context("fork").Process(target=weight.zero_)
    child.start()
    child.join()
    assert child.exitcode == 0
    assert weight.all()
