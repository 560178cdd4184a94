"""What only a real GPU can show. `make gpu-check` runs these."""

import pytest
import torch

import ferrule
from tiny_llama import assert_draws_afresh, assert_matches_the_cpu, devices, engine, llama_model

pytestmark = pytest.mark.usefixtures("hardware")


@pytest.mark.parametrize("length", [1000, 100_000, 300_000])
def test_a_call_follows_the_current_stream_and_does_not_wait(length):
    x = torch.full((4, length), torch.nan, device="cuda")
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        for busy_cycles in (1, 10**9):  # The first turn loads kernels, which may wait.
            torch.cuda.synchronize()
            x.fill_(torch.nan)
            torch.cuda._sleep(busy_cycles)
            x.zero_()
            result = ferrule.softmax_dropout(x, 0.5).sum(-1)
        assert not stream.query()
    stream.synchronize()
    assert result.tolist() == pytest.approx([1] * 4, abs=0.2)


def test_every_replay_draws_a_new_mask(hardware):
    x = torch.zeros(300, 300, device="cuda")
    with hardware.capture() as replay:
        results = [ferrule.softmax_dropout(x, 0.5) for _ in range(2)]
    masks = []
    for _ in range(2):
        replay()
        masks += [result.ravel() == 0 for result in results]
    correlations = torch.stack(masks).float().corrcoef() - torch.eye(4, device="cuda")
    assert correlations.abs().max() < 5 / 300


def test_every_replay_draws_new_tokens(hardware):
    logits = hardware.put(torch.zeros(200, 50_000))
    with hardware.capture() as replay:
        results = [ferrule.sample(logits, top_p=0.9) for _ in range(2)]
    draws = []
    for _ in range(2):
        replay()
        draws += [hardware.get(result) for result in results]
    assert len(torch.cat(draws).unique()) > 760  # About 7 of the 800 repeat by chance.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "starts", [None, [[0, 1, 2, 3, 4], [0, 70, 70, 71, 99], [0, 1, 3, 50, 50]]]
)
def test_one_graph_of_attention_serves_changing_lengths(hardware, dtype, starts):
    torch.manual_seed(0)
    query = torch.randn(4 if starts is None else 99, 8, 128).to(dtype)
    fixed = [query, *torch.randn(2, 1600, 16, 2, 128).to(dtype), torch.randperm(1600).view(4, -1)]
    # The capture sees no keys at all, so nothing can have been sized by them.
    changing = [torch.zeros(n, dtype=torch.int32) for n in ([4] if starts is None else [4, 5])]
    on_gpu = [hardware.put(tensor) for tensor in fixed + changing]
    with hardware.capture() as replay:
        result = ferrule.paged_attention(*on_gpu)
    for turn, lengths in enumerate([[1, 16, 17, 300], [6400, 0, 2049, 28], [5, 4097, 47, 0]]):
        changing = [torch.tensor(lengths), *([torch.tensor(starts[turn])] if starts else [])]
        for buffer, values in zip(on_gpu[4:], changing, strict=True):
            buffer.copy_(values)
        replay()
        wide = [tensor.float() for tensor in fixed[:3]]
        assert_rows_close(hardware.get(result), ferrule.paged_attention(*wide, fixed[3], *changing))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 8, 300])
def test_linear_under_capture(hardware, dtype, rows):
    """The vendor's BLAS may want to allocate or wait. In f32 it must not round to tf32 either."""
    torch.manual_seed(0)
    weight, bias = torch.randn(1000, 4096).to(dtype), torch.randn(1000)
    on_gpu = [hardware.put(t) for t in (torch.zeros(rows, 4096, dtype=dtype), weight, bias)]
    with hardware.capture() as replay:
        result = ferrule.linear(*on_gpu)
    for x in torch.randn(2, rows, 4096).to(dtype):
        on_gpu[0].copy_(x)
        replay()
        assert_rows_close(hardware.get(result), x.double() @ weight.double().T + bias)


def assert_rows_close(actual, exact):
    allowed = 1e-5 if actual.dtype == torch.float32 else torch.finfo(actual.dtype).eps
    assert ((actual.to(exact.dtype) - exact).norm(dim=-1) <= allowed * exact.norm(dim=-1)).all()


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model_type": "mistral", "sliding_window": 20, "head_dim": 64},
        {"hidden_size": 768, "intermediate_size": 2048, "vocab_size": 32000},
    ],
)
def test_a_random_model_with_graph_replay_matches_the_cpu(dtype, settings):
    assert_matches_the_cpu(devices.find_device("cuda"), dtype, **settings)


def test_the_models_graph_draws_afresh():
    assert_draws_afresh(devices.find_device("cuda"))


@pytest.mark.full
def test_a_pretrained_model_gives_the_cpus_tokens():
    checkpoint = pytest.importorskip("llama_checkpoint").Checkpoint
    steps = []
    for device in map(devices.find_device, ("cpu", "cuda")):
        try:
            model = checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct", device, "float32")
        except llama_model.CheckpointError as error:
            pytest.skip(f"offline: {error}")
        prompts = [model.encode(text, 32) for text in ("The capital of France is", "def fib(n):")]
        steps.append(list(engine.generate(model, prompts, model.stop_tokens, 32)))
    assert steps[0] == steps[1]


@pytest.mark.parametrize("inplace", [False, True])
def test_autograd_gives_the_cpus_gradients(inplace):
    """Not in the emulator, whose tensors lose their claimed device inside autograd."""

    def gradients(device):
        inputs = [tensor.to(device, copy=True).requires_grad_() for tensor in (x, bias)]
        result = ferrule.softmax_dropout(
            ferrule.layer_norm(inputs[0]), 0.3, bias=inputs[1], inplace=inplace, seed=5
        )
        return torch.autograd.grad(result.square().sum(), inputs)

    torch.manual_seed(0)
    x, bias = torch.randn(40, 3, 77), torch.randn(3, 77)
    torch.testing.assert_close(gradients("cuda"), gradients("cpu"), check_device=False)


def test_more_than_2_to_the_31_elements():
    x = torch.zeros(2097153, 1024, dtype=torch.float16, device="cuda")
    ferrule.softmax(x, out=x)
    assert x.min() == x.max() == 1 / 1024


def test_more_blocks_than_one_launch_takes():
    x = torch.zeros(2**21 * 128 + 1, 1, dtype=torch.float16, device="cuda")
    assert ferrule.softmax(x, out=x).min() == 1


def test_cupy_with_negative_strides_on_its_own_stream():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.log(cupy.asarray([[1, 3], [1, 1]], cupy.float32))[::-1, ::-1]
        result = ferrule.softmax(x)
        assert result.ravel().tolist() == pytest.approx([0.5, 0.5, 0.75, 0.25])
