"""What only the emulator can show of a call: its stream, its launches and its allocations."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gpus import ArrayOnGpu, TensorOnGpu0, current

import ferrule


@pytest.mark.parametrize(("length", "launches"), [(100, 1), (100_000, 1), (300_000, 3)])
def test_work_is_only_queued_and_on_the_callers_stream(emulated, length, launches):
    x = emulated.put(torch.zeros(length))
    with emulated.capture() as replay:
        ferrule.softmax(x, out=x)
    assert not emulated.get(x).any()
    assert replay() == launches
    assert emulated.get(x).sum() == pytest.approx(1)


def test_how_many_launches_the_inference_operators_take(emulated):
    def launches(operator, *arguments, **options):
        with emulated.capture() as replay:
            operator(*arguments, **options)
        return replay()

    (q, k, v), caches = (
        emulated.put(torch.zeros(3, 20, 2, 8)),
        emulated.put(torch.zeros(2, 1, 20, 2, 8)),
    )
    indices = emulated.put(torch.arange(20))
    table = emulated.put(torch.zeros(20, 4))
    assert launches(ferrule.rope_and_cache, indices, q, k, v, table, True, *caches, indices) == 1
    assert launches(ferrule.fused_add_rms_norm, q, k) == launches(ferrule.silu_and_mul, q) == 1
    assert launches(ferrule.sample, table, top_k=3, top_p=0.5, seed=0) == 1
    assert launches(ferrule.linear, table, table) == launches(ferrule.linear, table.T, table.T) == 1
    assert launches(ferrule.linear, table, table, table[:, 0]) == 2
    pages = (*caches, 0 * indices[:, None])
    assert launches(ferrule.paged_attention, q, *pages, indices) == 3
    assert launches(ferrule.paged_attention, q, *pages, indices[19:], indices[::19]) == 4


def test_another_librarys_arrays_draw_new_tokens_at_each_replay(emulated):
    with emulated.capture() as replay:
        result = ferrule.sample(ArrayOnGpu(np.zeros((20, 3000), np.float32)))
    draws = set()
    for _ in range(2):
        replay()
        draws |= set(result.host)
    assert len(draws) > 33


def test_scratch_is_pytorchs_and_so_is_its_failure(emulated, monkeypatch):
    def fail(*_, **__):
        raise torch.OutOfMemoryError

    x = emulated.put(torch.zeros(300_000))
    monkeypatch.setattr(TensorOnGpu0, "new_empty", fail)
    with pytest.raises(torch.OutOfMemoryError):
        ferrule.softmax(x, out=x)
    assert not emulated.get(x).any()


def test_a_drawn_seed_stays_on_the_device(emulated):
    """So that PyTorch's own kernel, in a real graph, can change it."""
    x = emulated.put(torch.zeros(50, 50))
    with emulated.capture() as replay:
        result = ferrule.softmax_dropout(x, 0.5)
    seed = next(tensor for tensor in current.in_use if tensor.dtype == torch.int64)
    seed.fill_(7)
    replay()
    wanted = ferrule.softmax_dropout(torch.zeros(50, 50), 0.5, seed=7)
    assert torch.equal(emulated.get(result) == 0, wanted == 0)


def test_another_librarys_arrays_draw_a_new_mask_at_each_replay(emulated):
    with emulated.capture() as replay:
        result = ferrule.softmax_dropout(ArrayOnGpu(np.zeros((100, 100), np.float32)), 0.5)
        assert ArrayOnGpu.streams_asked_for[-1] == current.stream
    masks = []
    for _ in range(2):
        replay()
        masks.append(result.host == 0)
    assert np.mean(masks) == pytest.approx(0.5, abs=0.02)
    assert np.mean(masks[0] == masks[1]) == pytest.approx(0.5, abs=0.03)


def test_another_librarys_arrays(emulated):
    x = ArrayOnGpu(np.zeros(300_000, np.float32))
    result = ferrule.softmax(x, dtype=np.float64)
    assert ArrayOnGpu.streams_asked_for[-1] == 1
    emulated.wait()
    assert (type(result), result.dtype) == (ArrayOnGpu, np.float64)
    np.testing.assert_allclose(result.host, 1 / 300_000, rtol=1e-12)

    x.read_only = True
    with pytest.raises(ValueError, match="out is read-only"):
        ferrule.softmax(x, out=x)


def test_an_array_that_names_no_stream_can_follow_but_not_lead(emulated):
    class Silent(ArrayOnGpu):
        __cuda_array_interface__ = property(lambda _: {})

    bias = Silent(np.float32([0, -np.inf]))
    with pytest.raises(ferrule.UnsupportedError, match="does not say which stream"):
        ferrule.softmax(bias)
    result = ferrule.softmax_dropout(emulated.put(torch.zeros(2)), 0, bias=bias)
    assert emulated.get(result).tolist() == [1, 0]


def softmax_in_a_new_process(backend_path):
    code = """
import ferrule, gpus, torch
result = ferrule.softmax(torch.zeros(2).as_subclass(gpus.TensorOnGpu0))
ferrule.synchronize()
print(ferrule.backends(), result.tolist())
"""
    environment = {"FERRULE_BACKEND_PATH": backend_path, "PYTHONPATH": Path(__file__).parent}
    command = [sys.executable, "-c", code]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return run.stdout + run.stderr


def test_cuda_tensors_reach_a_metax_build(emulator_module, tmp_path):
    (tmp_path / emulator_module.name.replace("cuda", "metax")).symlink_to(emulator_module)
    assert softmax_in_a_new_process(tmp_path) == "['cpu', 'metax'] [0.5, 0.5]\n"


def test_a_missing_or_broken_module_is_named(emulator_module, tmp_path):
    assert "built without its cuda back end" in softmax_in_a_new_process(tmp_path)
    (tmp_path / emulator_module.name).write_text("not a library")
    assert "the cuda back end does not load" in softmax_in_a_new_process(tmp_path)
