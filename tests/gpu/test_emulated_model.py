"""The example's model on the real GPU source, with its decode steps padded and replayed."""

from functools import partial

import pytest

from native_runner import NativeRunner
from stand_in_graph import gpu_on_the_host
from tiny_llama import assert_matches_the_cpu


@pytest.mark.parametrize("target", ["cuda:0", "metax:0"])
@pytest.mark.parametrize(
    ("dtype", "settings"),
    [("f32", {}), ("bf16", {"head_dim": 64, "model_type": "mistral", "sliding_window": 20})],
)
def test_prefill_and_decode_match_the_cpu(target, dtype, settings, native_command, monkeypatch):
    runner = NativeRunner(native_command("case_runner"))
    gpu, execute, _ = gpu_on_the_host(monkeypatch, partial(runner.call, target))
    assert_matches_the_cpu(gpu, dtype, execute, **settings)
    runner.close()
