"""Calls from Python on the stand-in's tensors. test_torch_npu.py runs them in their own process."""

import ctypes
from functools import partial

import numpy as np
import pytest
import torch
import torch_npu
from torch.testing import assert_close

import ferrule
from ferrule import _native
from ferrule._bench import NPU_PEERS, load_peers, on_gpu
from ferrule._specs import SPECS, activation, fused, norm, paged_attention
from ferrule._specs import reshape_and_cache_flash as cache
from ferrule._specs import rotary_embedding as rotary
from ferrule._specs.spec import Case
from test_known_faults import far_apart


def put(tensor):
    return tensor.clone().as_subclass(torch_npu.NpuTensor)


def test_a_result_is_on_the_npu_and_made_on_the_current_stream(monkeypatch):
    monkeypatch.setattr(torch_npu.state, "stream", 48)
    x = put(torch.zeros(4))
    memory = (ctypes.c_float * 4).from_address(x.data_ptr())
    assert ferrule.softmax(x, out=x).device.type == "npu"
    torch_npu.double.aclrtSynchronizeStream(ctypes.c_void_p(0))
    assert list(memory) == [0] * 4
    torch_npu.double.aclrtSynchronizeStream(ctypes.c_void_p(48))
    assert list(memory) == [0.25] * 4


def test_pytorchs_held_work_goes_first():
    x = put(torch.zeros(9))
    x.random_(1, 9)
    assert_close(ferrule.softmax(x).cpu(), x.cpu().softmax(-1))

    masks = []
    for seed in (1, 2, 1):  # Drawing the seed is itself held, and so is filling the scratch.
        torch.manual_seed(seed)
        masks.append(ferrule.softmax_dropout(put(torch.zeros(500)), 0.5))
        assert not torch_npu.state.held
    assert [torch.equal(masks[0], mask) for mask in masks[1:]] == [False, True]


def test_scratch_is_pytorchs_and_so_is_its_failure(monkeypatch):
    def fail(*_, **__):
        raise torch.OutOfMemoryError

    x = put(torch.zeros(4))
    monkeypatch.setattr(torch_npu.NpuTensor, "new_empty", fail)
    with pytest.raises(torch.OutOfMemoryError):
        ferrule.softmax(x, out=x)
    assert not x.any()


def test_refusals():
    x = put(torch.zeros(4))
    with pytest.raises(ValueError, match="out is on cpu, expected npu:0 like x"):
        ferrule.softmax(x, out=torch.zeros(4))
    with pytest.raises(ferrule.UnsupportedError, match="x has type float64"):
        ferrule.softmax(x.double())
    x.npu_format = 29
    with pytest.raises(ferrule.UnsupportedError, match="x has NPU format 29"):
        ferrule.softmax(x)


def test_another_plug_ins_tensor_is_not_taken_for_an_npus(monkeypatch):
    monkeypatch.setattr(torch_npu.NpuTensor, "device", "musa:0")
    with pytest.raises(ferrule.UnsupportedError, match="x is on device musa:0"):
        ferrule.softmax(put(torch.zeros(4)))


def test_synchronize_reports_a_bad_position():
    query, table = put(torch.ones(1, 2)), put(torch.ones(1, 2))
    ferrule.rotary_embedding(put(torch.tensor([1])), query, None, 2, table, True)
    with pytest.raises(IndexError, match="rotary_embedding skipped a token"):
        ferrule.synchronize()


def test_attention_takes_its_lengths_on_the_host():
    caches = put(torch.full((2, 3, 16, 1, 2), torch.nan))
    new = put(torch.tensor([[[1.0, 2]], [[3, 4]]]))
    ferrule.reshape_and_cache_flash(0 * new, new, *caches, put(torch.tensor([32, 33])))
    attend = partial(ferrule.paged_attention, new, *caches, put(torch.tensor([[2, -1]])))
    lengths, starts = torch.tensor([2]), np.array([0, 2])
    result = attend(lengths, starts)
    starts[:] = 0  # They have been read, though the stream has not run.
    assert result.device.type == "npu"
    assert result.tolist() == [[[1, 2]], [[2, 3]]]
    with pytest.raises(ValueError, match="seq_lens is on npu:0, expected cpu, as Ascend reads"):
        attend(put(lengths), starts)
    with pytest.raises(ValueError, match="block_table is on cpu, expected npu:0 like query"):
        ferrule.paged_attention(new, *caches, torch.tensor([[2]]), lengths, starts)


def test_sample_draws_its_seed_from_pytorch():
    logits = torch.zeros(20, 50)
    torch.manual_seed(3)
    first, second = (ferrule.sample(put(logits), 0.8).tolist() for _ in range(2))
    torch.manual_seed(3)
    seed = put(torch.tensor(0)).random_().item()
    assert first == ferrule.sample(logits, 0.8, seed=seed).tolist() != second


@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_past_32_bits(axis):
    def far(shape, axis=0):
        return torch.from_numpy(far_apart(shape, axis)).as_subclass(torch_npu.NpuTensor)

    x = far((2, 4))
    assert ferrule.softmax(x, axis, out=x).tolist() == [[1 / x.shape[axis]] * 4] * 2

    query, table = far((2, 2, 2), axis), far((2, 2))
    query[..., 0], query[..., 1], table[1, 1] = 1, 2, 1
    ferrule.rotary_embedding(put(torch.tensor([1, 1])), query, None, 2, table, True)
    assert query.tolist() == [[[-2, 1]] * 2] * 2

    keys, values = far((2, 2, 2, 2), axis), far((2, 2, 2, 2), axis + 2)
    ferrule.reshape_and_cache_flash(query, query, keys, values, put(torch.tensor([0, 3])))
    assert keys[1, 1].tolist() == values[1, 1].tolist() == query[1].tolist()
    table = put(torch.tensor([[0, 1]]))
    seen = ferrule.paged_attention(query[:1], keys, values, table, torch.tensor([4]), window=1)
    assert seen.tolist() == query[1:].tolist()


def on_the_npu(function):
    """Autograd hands back plain tensors, which have lost the stand-in's claim."""

    def claim(value):
        return value.as_subclass(torch_npu.NpuTensor) if torch.is_tensor(value) else value

    def call(*arguments):
        with torch._C._EnableTorchFunction():  # So that a new result has the claim too.
            return function(*map(claim, arguments))

    return call


def test_gradients(monkeypatch):
    for name in ("softmax_dropout_backward", "layer_norm_backward"):
        monkeypatch.setattr(_native, name, on_the_npu(getattr(_native, name)))
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(3, 5, 8), (8,), (5, 8)]]
    incoming = torch.randn(3, 5, 8)
    x, weight, bias = ours = [put(tensor).requires_grad_() for tensor in start]
    result = ferrule.softmax_dropout(ferrule.layer_norm(x, weight), 0.25, bias=bias)
    (result * put(incoming)).sum().backward()

    x, weight, bias = theirs = [tensor.requires_grad_() for tensor in start]
    probabilities = (torch.nn.functional.layer_norm(x, (8,), weight) + bias).softmax(-1)
    (probabilities * (result.detach().cpu() != 0) / 0.75 * incoming).sum().backward()
    for mine, reference in zip(ours, theirs, strict=True):
        assert_close(mine.grad.cpu(), reference.grad)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("rms_norm", Case(norm._arguments, "rms_norm", (3, 16), "bf16")),
        ("fused_add_rms_norm", Case(fused._add_norm, (3, 16), "bf16")),
        ("silu_and_mul", Case(activation._arguments, "silu_and_mul", (3, 16), "bf16")),
        ("paged_attention", Case(paged_attention._arguments, 2, (20,), (4, 2), 16, "bf16")),
        ("rotary_embedding", Case(rotary._arguments, (3,), (2, 1), 32, "f16", is_neox=False)),
        ("reshape_and_cache_flash", Case(cache._arguments, (3, 2, 8), "bf16")),
    ],
)
def test_torch_npus_own_operators_are_peers(name, case):
    result = on_gpu.measure(torch.device("npu"), SPECS[name], case, load_peers(NPU_PEERS))
    assert set(result.peers) == {"torch", "torch_npu"}
