"""The example's model on the real back end over the double."""

import pytest
from test_torch_npu import build, run_module  # noqa: F401

from tiny_llama import EXAMPLES, assert_matches_the_cpu, devices, engine, random_model, save_tiny


@pytest.mark.parametrize(("dtype", "settings"), [("f32", {}), ("bf16", {"head_dim": 64})])
def test_prefill_and_decode_match_the_cpu(dtype, settings, execute):
    arrays = devices.Device()  # The runner uploads them for each call, but for the lengths.
    arrays.heads_first = devices.Npu.heads_first
    assert_matches_the_cpu(arrays, dtype, execute, **settings)


def test_the_command_gives_the_cpus_tokens(build, tmp_path, monkeypatch):  # noqa: F811
    tokenizer, prompts = save_tiny(tmp_path), ["t5 t9 t2", "t11"]
    monkeypatch.chdir(EXAMPLES)
    text = run_module(build, "generate", tmp_path, *prompts, "--max-tokens", "5", "--device", "npu")
    tokens = [tokenizer.encode(prompt).ids for prompt in prompts]
    steps = list(engine.generate(random_model(devices.Device(), "f32"), tokens, (), 5))
    assert text.split() == [f"t{chosen[row]}" for row in (0, 1) for chosen in steps]
