"""The inference operators from Python on a GPU: the real one, or otherwise the emulated one."""

import pytest
import torch

import ferrule

NAN, INF = torch.nan, torch.inf


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "starts", [None, [[0, 1, 2, 3, 4], [0, 70, 70, 71, 99], [0, 1, 3, 50, 50]]]
)
def test_one_graph_of_attention_serves_changing_lengths(gpu, dtype, starts):
    torch.manual_seed(0)
    query = torch.randn(4 if starts is None else 99, 8, 64).to(dtype)
    fixed = [query, *torch.randn(2, 1600, 16, 2, 64).to(dtype), torch.randperm(1600).view(4, -1)]
    # The capture sees no keys at all, so nothing can have been sized by them.
    changing = [torch.zeros(n, dtype=torch.int32) for n in ([4] if starts is None else [4, 5])]
    on_gpu = [gpu.put(tensor) for tensor in fixed + changing]
    with gpu.capture() as replay:
        result = ferrule.paged_attention(*on_gpu)
    for turn, lengths in enumerate([[1, 16, 17, 300], [6400, 0, 2049, 28], [5, 4097, 47, 0]]):
        changing = [torch.tensor(lengths), *([torch.tensor(starts[turn])] if starts else [])]
        for buffer, values in zip(on_gpu[4:], changing, strict=True):
            buffer.copy_(values)
        replay()
        wide = [tensor.float() for tensor in fixed[:3]]
        assert_rows_close(gpu.get(result), ferrule.paged_attention(*wide, fixed[3], *changing))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 8, 70])
def test_linear_under_capture(gpu, dtype, rows):
    """The vendor's BLAS may want to allocate or wait. In f32 it must not round to tf32 either."""
    torch.manual_seed(0)
    weight, bias = torch.randn(200, 4096).to(dtype), torch.randn(200)
    on_gpu = [gpu.put(t) for t in (torch.zeros(rows, 4096, dtype=dtype), weight, bias)]
    ferrule.linear(*on_gpu)
    with gpu.capture() as replay:
        result = ferrule.linear(*on_gpu)
    for x in torch.randn(2, rows, 4096).to(dtype):
        on_gpu[0].copy_(x)
        replay()
        assert_rows_close(gpu.get(result), x.double() @ weight.double().T + bias)


def assert_rows_close(actual, exact):
    allowed = 1e-5 if actual.dtype == torch.float32 else torch.finfo(actual.dtype).eps
    assert ((actual.to(exact.dtype) - exact).norm(dim=-1) <= allowed * exact.norm(dim=-1)).all()


def attend(gpu, table, lengths, starts=None):
    """Four tokens. Block b of the three holds two values of b + 1."""
    values = torch.arange(1.0, 4).reshape(3, 1, 1, 1).expand(3, 2, 1, 1)
    indices = [torch.tensor(each) for each in (table, lengths, starts) if each is not None]
    tensors = map(gpu.put, [torch.zeros(4, 1, 1), values, values, *indices])
    out, lse = ferrule.paged_attention(*tensors, return_lse=True)
    return gpu.get(out).ravel().tolist(), gpu.get(lse).ravel().tolist()


@pytest.mark.parametrize("bad", [-1, 3, 2**31, -(2**63), 2**63 - 1])
def test_a_bad_length_gives_zeros_for_its_sequence_alone(gpu, bad):
    out, lse = attend(gpu, [[0], [1], [1], [2]], [2, bad, 1, 2])
    assert (out, lse[1]) == ([1, 0, 2, 3], -INF)
    with pytest.raises(IndexError, match="paged_attention skipped a sequence: seq_lens has"):
        ferrule.synchronize()


@pytest.mark.parametrize("bad", [-1, 3, 2**32, -(2**63), 2**63 - 1])
def test_a_bad_block_is_not_read(gpu, bad):
    assert attend(gpu, [[0], [bad], [1], [2]], [2] * 4)[0] == [1, 0, 2, 3]
    with pytest.raises(IndexError, match="paged_attention skipped a block: block_table has"):
        ferrule.synchronize()


@pytest.mark.parametrize(
    "starts", [[1, 2, 4], [-1, 2, 4], [0, 3, 2], [0, 2, 5], [0, -(2**63), 4], [0, 2**63 - 1, 4]]
)
def test_bad_starts_give_zeros(gpu, starts):
    assert attend(gpu, [[0], [1]], [2, 2], starts) == ([0] * 4, [-INF] * 4)
    with pytest.raises(IndexError, match="skipped every token: cu_seqlens_q has"):
        ferrule.synchronize()


def test_an_idle_sequence_is_not_checked(gpu):
    assert attend(gpu, [[0], [-1], [2]], [2, -7, 2], [0, 2, 2, 3])[0] == [1, 1, 3, 0]
    ferrule.synchronize()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("tokens", [4, 100])
def test_an_infinite_value_reaches_only_the_tokens_that_see_it(gpu, dtype, tokens):
    values = torch.ones(1, tokens, 1, 8, dtype=dtype)
    values[0, 1, 0, 3] = -INF
    indices = map(torch.tensor, ([[0]], [tokens], [0, tokens]))
    tensors = map(gpu.put, [values[0].clamp(0, 0), values.clamp(0, 0), values, *indices])
    wanted = torch.ones(tokens, 1, 8, dtype=dtype)
    wanted[1:3, 0, 3] = -INF
    assert torch.equal(gpu.get(ferrule.paged_attention(*tensors, window=2)), wanted)


def test_rope_and_cache_skips_all_of_a_token_with_a_bad_position(gpu):
    query, key, value = (gpu.put(torch.tensor([[[1.0, 2, 3]]] * 3)) for _ in range(3))
    table, caches = gpu.put(torch.tensor([[0.0, 1]])), gpu.put(torch.zeros(2, 1, 3, 1, 3))
    for positions, slots, words in [
        ([0, 1, 0], [0, 1], "positions has 1"),
        ([0] * 3, [3], "has 3"),
    ]:
        indices = [gpu.put(torch.tensor(each)) for each in (positions, slots)]
        ferrule.rope_and_cache(indices[0], query, key, value, table, True, *caches, indices[1])
        with pytest.raises(IndexError, match=f"rope_and_cache .* {words},"):
            ferrule.synchronize()
        assert gpu.get(caches).flatten(1).tolist() == [[-2, 1, 3] + [0] * 6, [1, 2, 3] + [0] * 6]
    assert gpu.get(key)[:, 0].tolist() == [[-1, -2, 3], [-2, 1, 3], [-1, -2, 3]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_neox", [False, True])
def test_rope_and_cache_gives_the_bits_of_its_two_operators(gpu, dtype, is_neox):
    torch.manual_seed(0)
    qkv, indices = torch.randn(3, 9, 2, 64).to(dtype), gpu.put(torch.randperm(9))
    table = gpu.put(torch.randn(9, 48))
    fused, apart = (gpu.put(qkv) for _ in range(2))
    caches = gpu.put(torch.zeros(2, 2, 3, 3, 2, 64, dtype=dtype))
    ferrule.rope_and_cache(indices, *fused, table, is_neox, *caches[0], indices)
    ferrule.rotary_embedding(indices, apart[0], apart[1], 64, table, is_neox)
    ferrule.reshape_and_cache_flash(apart[1], apart[2], *caches[1], indices)
    assert torch.equal(gpu.get(fused), gpu.get(apart))
    assert torch.equal(*gpu.get(caches))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(40, 300), (2, 70_000)])
@pytest.mark.parametrize("settings", [{"top_k": 33}, {"top_p": 0.5}, {"top_k": 200, "top_p": 0.9}])
def test_tied_logits_give_the_cpus_tokens(gpu, dtype, shape, settings):
    """Both zeros are among them. With two weights, no point falls near a boundary."""
    torch.manual_seed(0)
    logits = torch.tensor([-0.0, 0.0, -1.0], dtype=dtype)[torch.randint(3, shape)]
    tokens = ferrule.sample(gpu.put(logits), seed=9, **settings)
    assert torch.equal(gpu.get(tokens), ferrule.sample(logits, seed=9, **settings))


@pytest.mark.parametrize("vocabulary", [3, 40_000])
@pytest.mark.parametrize(
    ("row", "setting", "words"),
    [
        ([0, NAN, 0], {}, "logits has NaN or no finite value"),
        ([-INF, INF, -INF], {}, "logits has NaN or no finite value"),
        ([-INF] * 3, {"top_p": 0.5}, "logits has NaN or no finite value"),
        *[([0, 1, 2], {"temperature": bad}, "out of range") for bad in (-1.0, NAN, INF)],
        *[([0, 1, 2], {"top_p": bad}, "out of range") for bad in (0.0, NAN, 1.5)],
        ([0, 1, 2], {"top_k": -2}, "out of range"),
    ],
)
def test_a_row_that_cannot_be_sampled_gives_token_0(gpu, vocabulary, row, setting, words):
    logits = torch.full((2, vocabulary), -INF)
    logits[0, 2], logits[1, -3:] = 0, torch.tensor(row)
    tensors = {name: gpu.put(torch.tensor([1, bad])) for name, bad in setting.items()}
    assert gpu.get(ferrule.sample(gpu.put(logits), **tensors)).tolist() == [2, 0]
    with pytest.raises(IndexError, match=f"sample skipped a token: .*{words} in row 1,"):
        ferrule.synchronize()


def test_offsets_past_32_bits(gpu):
    far = 2**32 + 1024
    memory = gpu.empty(far + 4096, torch.float16)

    def far_apart(values, start):
        values = torch.tensor(values, dtype=torch.float16)
        view = memory.as_strided(values.shape, (far, *values.stride()[1:]), start)
        return view.copy_(gpu.put(values))

    x, out = far_apart([[0, 0], [20, 3]], 0), far_apart([[9, 9], [9, 9]], 64)
    assert gpu.get(ferrule.sample(far_apart([[1, 0], [0, 1]], 32), 0)).tolist() == [0, 1]
    ferrule.silu_and_mul(x, out=out[:, :1])
    assert gpu.get(out).tolist() == [[0, 9], [60, 9]]
    assert gpu.get(ferrule.linear(x, x, out=out)).tolist() == [[0, 0], [0, 409]]
    ferrule.fused_add_rms_norm(out.fill_(1), x)
    assert gpu.get(x).tolist() == [[1, 1], [21, 4]]
    cache = far_apart([[[[1] * 8]], [[[5] * 8]]], 128)
    query, out = (far_apart([[[0] * 8]] * 2, start) for start in (256, 512))
    indices = (gpu.put(torch.tensor(each)) for each in ([[1], [0]], [1, 1]))
    ferrule.paged_attention(query, cache, cache, *indices, out=out)
    assert gpu.get(out).tolist() == [[[5] * 8], [[1] * 8]]
