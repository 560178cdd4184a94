"""PyTorch in eager mode, written as fast as its public operators allow."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

import ferrule
from ferrule._bench.contender import Contender
from ferrule._specs.arena import Array
from ferrule._specs.spec import Arguments

VERSION = torch.__version__
torch.set_num_threads(ferrule.num_threads())


def as_tensor(array: Array | torch.Tensor) -> torch.Tensor:
    """Share an array's memory, also for the types that NumPy cannot export."""
    if isinstance(array, torch.Tensor):
        return array
    same_size = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return same_size.view(getattr(torch, array.dtype.name))


def as_tensors(arguments: Arguments) -> Arguments:
    return {k: as_tensor(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}


def returning(name: str, run: Callable[[], torch.Tensor]) -> Contender:
    return Contender(name, run, lambda: run().double().numpy())


def plain_softmax_dropout(
    input: torch.Tensor,
    dropout_prob: float,
    mask: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    seed: int | None = None,
) -> torch.Tensor:
    if mask is not None:
        input = input + mask
    if bias is not None:
        input = input + bias if mask is None else input.add_(bias)
    return torch.nn.functional.dropout(input.softmax(-1), dropout_prob)


def split_pairs(heads: torch.Tensor, is_neox: bool) -> tuple[torch.Tensor, ...]:
    return heads.chunk(2, -1) if is_neox else (heads[..., ::2], heads[..., 1::2])


def plain_rotary_embedding(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
) -> None:
    cos, sin = torch.embedding(cos_sin_cache, positions).unsqueeze(-2).chunk(2, -1)
    for heads in (query, key):
        turning = heads[..., : cos_sin_cache.shape[1]]
        a, b = split_pairs(turning, is_neox)
        new_a = (a * cos).addcmul_(b, sin, value=-1)
        b.mul_(cos).addcmul_(a, sin)
        a.copy_(new_a)


def hidden_keys(x: torch.Tensor) -> torch.Tensor:
    queries, keys = x.shape[-2:]
    return x.new_ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)


def plain_softmax(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    return x.softmax(dim)


def plain_log_softmax(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    return x.log_softmax(dim)


def plain_causal_softmax(x: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    return x.masked_fill(hidden, -torch.inf).softmax(-1)


def differentiable(name: str, **arguments: Any) -> Callable[[], torch.Tensor]:
    """Return an operator's forward call as one writes it for autograd."""
    if name == "causal_softmax":
        arguments["hidden"] = hidden_keys(arguments["x"])
    return partial(plain_norm if name.endswith("norm") else globals()[f"plain_{name}"], **arguments)


def softmax(x: Array, out: Array, dim: int = -1) -> Iterator[Contender]:
    yield Contender("torch", partial(torch.softmax, as_tensor(x), dim, out=as_tensor(out)))


def log_softmax(x: Array, out: Array, dim: int = -1) -> Iterator[Contender]:
    yield Contender("torch", partial(torch.log_softmax, as_tensor(x), dim, out=as_tensor(out)))


def causal_softmax(x: Array, out: Array) -> Iterator[Contender]:
    scores, result = as_tensor(x), as_tensor(out)
    mask = scores.new_zeros(x.shape[-2:]).masked_fill(hidden_keys(scores), -torch.inf)
    masked = torch.empty_like(scores)
    yield Contender(
        "torch", lambda: torch.softmax(torch.add(scores, mask, out=masked), -1, out=result)
    )


def softmax_dropout(**arguments: Any) -> Iterator[Contender]:
    yield returning("torch", partial(plain_softmax_dropout, **as_tensors(arguments)))


def softmax_backward(
    grad_out: Array, probabilities: Array, out: Array, dim: int = -1
) -> Iterator[Contender]:
    g, y, result = map(as_tensor, (grad_out, probabilities, out))
    backward = torch.ops.aten._softmax_backward_data.out
    yield Contender("torch", partial(backward, g, y, dim, y.dtype, grad_input=result))


def log_softmax_backward(
    grad_out: Array, log_probabilities: Array, out: Array, dim: int = -1
) -> Iterator[Contender]:
    g, y, result = map(as_tensor, (grad_out, log_probabilities, out))
    backward = torch.ops.aten._log_softmax_backward_data.out
    yield Contender("torch", partial(backward, g, y, dim, y.dtype, out=result))


def causal_softmax_backward(
    grad_out: Array, probabilities: Array, out: Array
) -> Iterator[Contender]:
    """A real call's hidden probabilities are 0, and the plain gradient is then the causal one."""
    y = as_tensor(probabilities)
    return softmax_backward(grad_out, y.masked_fill(hidden_keys(y), 0), out)  # type: ignore[arg-type]


def softmax_dropout_backward(
    grad_out: Array, probabilities: Array, out: Array, grad_bias: Array | None = None, **_: Any
) -> Iterator[Contender]:
    """Without dropout, as PyTorch cannot be given Ferrule's mask."""
    (plain,) = softmax_backward(grad_out, probabilities, out)
    if grad_bias is None:
        yield plain
        return
    result, total = as_tensor(out), as_tensor(grad_bias)
    axes = [axis for axis, length in enumerate(total.shape) if length == 1]

    def with_sum() -> None:
        plain.run()
        torch.sum(result, axes, keepdim=True, out=total) if axes else total.copy_(result)

    yield Contender("torch", with_sum)


def plain_norm(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    out: Any = None,
) -> torch.Tensor:
    """layer_norm if there is a bias, and otherwise rms_norm. Neither has a form with `out`."""
    if bias is None:
        return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)
    return torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias, eps)


def rms_norm(**arguments: Any) -> Iterator[Contender]:
    yield returning("torch", partial(plain_norm, **as_tensors(arguments)))


layer_norm = rms_norm


def rms_norm_backward(
    grad_out: Array, x: Array, weight: Array, eps: float, out: Array, **targets: Array
) -> Iterator[Contender]:
    """Through autograd, which keeps the forward call's statistics and allocates its results."""
    if isinstance(x, torch.Tensor):  # On a device. A graph cannot capture a backward pass alone.
        return
    inputs = [as_tensor(array).detach().requires_grad_() for array in (x, weight)]
    if "grad_bias" in targets:
        inputs.append(torch.zeros_like(inputs[1], requires_grad=True))
    result = plain_norm(*inputs, eps=eps)  # type: ignore[arg-type, misc]
    run = partial(torch.autograd.grad, result, inputs, as_tensor(grad_out), retain_graph=True)

    def fill_targets() -> None:
        for target, gradient in zip([out, *targets.values()], run(), strict=True):
            as_tensor(target).copy_(gradient)

    yield Contender("torch", run, fill_targets)


layer_norm_backward = rms_norm_backward


def plain_add_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> None:
    x.copy_(plain_norm(residual.add_(x), weight, eps=eps))


def fused_add_rms_norm(**arguments: Any) -> Iterator[Contender]:
    yield Contender("torch", partial(plain_add_norm, **as_tensors(arguments)))


def silu_and_mul(x: Array, out: Array) -> Iterator[Contender]:
    (gate, up), result = as_tensor(x).chunk(2, -1), as_tensor(out)
    yield Contender("torch", lambda: torch.ops.aten.silu.out(gate, out=result).mul_(up))


def gelu_and_mul(x: Array, out: Array, **options: str) -> Iterator[Contender]:
    (gate, up), result = as_tensor(x).chunk(2, -1), as_tensor(out)
    yield Contender("torch", lambda: torch.ops.aten.gelu.out(gate, out=result, **options).mul_(up))


def gelu(x: Array, out: Array, **options: str) -> Iterator[Contender]:
    yield Contender(
        "torch", partial(torch.ops.aten.gelu.out, as_tensor(x), out=as_tensor(out), **options)
    )


def linear(x: Array, weight: Array, bias: Array | None, out: Array) -> Iterator[Contender]:
    rows, weights, result = map(as_tensor, (x, weight, out))
    if bias is not None:
        yield Contender("torch", partial(torch.addmm, as_tensor(bias), rows, weights.T, out=result))
        return
    yield Contender("torch", partial(torch.mm, rows, weights.T, out=result))
    if len(rows) == 1:
        yield Contender("torch", partial(torch.mv, weights, rows[0], out=result[0]))


def sdpa_calls(
    query: Array, block_table: Array, seq_lens: Array, **rest: Any
) -> Iterator[Callable[[], torch.Tensor]]:
    """SDPA on sequences of one length, which are gathered from their pages beforehand.

    Each result has its elements in the order of Ferrule's.
    """
    batch, length = len(seq_lens), int(seq_lens[0])
    q = as_tensor(query).unflatten(0, (batch, -1)).transpose(1, 2)
    pages = as_tensor(block_table)[:, : -(-length // rest["key_cache"].shape[1])].long()
    k, v = (
        as_tensor(rest[name])
        .to(q.dtype)[pages]
        .flatten(1, 2)[:, :length]
        .transpose(1, 2)
        .contiguous()
        for name in ("key_cache", "value_cache")
    )
    attend = torch.nn.functional.scaled_dot_product_attention
    tokens = q.shape[2]
    mask = ~hidden_keys(q.new_empty(tokens, length)) if 1 < tokens < length else None
    grouped = partial(attend, q, k, v, mask, is_causal=tokens == length, enable_gqa=True)
    if tokens > 1:
        yield lambda: grouped().transpose(1, 2)
        return
    yield grouped
    # A group of heads can pass for as many queries.
    yield partial(attend, q.reshape(batch, k.shape[1], -1, q.shape[3]), k, v)


def _sdpa_in_turn(
    query: Array, block_table: Array, seq_lens: Array, cu_seqlens_q: Any = None, **rest: Any
) -> Iterator[Callable[[], torch.Tensor]]:
    """A call for each sequence, where they differ."""
    starts = list(range(len(seq_lens) + 1)) if cu_seqlens_q is None else cu_seqlens_q.tolist()
    if len(set(zip(np.diff(starts), seq_lens.tolist(), strict=True))) == 1:
        yield from sdpa_calls(query, block_table, seq_lens, **rest)
        return
    ways = [
        list(sdpa_calls(query[start:end], block_table[i : i + 1], seq_lens[i : i + 1], **rest))
        for i, (start, end) in enumerate(pairwise(starts))
    ]
    for calls in ([way[0] for way in ways], [way[-1] for way in ways]):
        yield partial(lambda calls: torch.cat([call().flatten() for call in calls]), calls)


def paged_attention(**arguments: Any) -> Iterator[Contender]:
    def result(run: Callable[[], torch.Tensor]) -> Array:
        return run().reshape(arguments["out"].shape).double().numpy()

    for run in _sdpa_in_turn(**arguments):
        yield Contender("torch", run, partial(result, run))


def sample(
    logits: Array | torch.Tensor,
    out: Array,
    temperature: float = 1,
    top_k: int = 0,
    top_p: float = 1,
    **_: Any,
) -> Iterator[Contender]:
    if temperature == 0:
        yield Contender("torch", partial(torch.argmax, as_tensor(logits), -1, out=as_tensor(out)))
        return
    if not isinstance(logits, torch.Tensor):  # On the CPU, transformers is the peer that sorts.
        return

    def draw(rank: Callable[[], tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
        ranked, tokens = rank()
        shares = (ranked[:, : top_k or None].float() / temperature).softmax(-1)
        shares.masked_fill_(shares.cumsum(-1) - shares >= top_p, 0)
        # The winner of an exponential race, which unlike multinomial checks nothing.
        winners = shares.div_(torch.empty_like(shares).exponential_()).argmax(-1, keepdim=True)
        return tokens.gather(-1, winners)

    yield Contender("torch", partial(draw, partial(logits.sort, descending=True)))
    if top_k:
        yield Contender("torch.topk", partial(draw, partial(logits.topk, top_k)))


def rope_and_cache(
    positions: Array, query: Array, cos_sin_cache: Array, is_neox: bool, **write: Any
) -> Iterator[Contender]:
    write = as_tensors(write)  # Once, so that a compiler sees that both halves have the one key.
    rotary = {
        "positions": positions,
        "query": query,
        "key": write["key"],
        "cos_sin_cache": cos_sin_cache,
    }
    (rotate,) = rotary_embedding(**rotary, head_size=query.shape[-1], is_neox=is_neox)
    *_, store = reshape_and_cache_flash(**write)
    yield Contender("torch", lambda: (rotate.run(), store.run()))


def rotary_embedding(**arguments: Any) -> Iterator[Contender]:
    yield Contender("torch", partial(plain_rotary_embedding, **as_tensors(arguments)))


def reshape_and_cache_flash(**arguments: Any) -> Iterator[Contender]:
    given = as_tensors(arguments)
    slots, block_size = given["slot_mapping"], given["key_cache"].shape[1]
    sides = [
        (given["key"], given["key_cache"], given.get("k_scale")),
        (given["value"], given["value_cache"], given.get("v_scale")),
    ]

    def stored(
        source: torch.Tensor, dtype: torch.dtype, scale: torch.Tensor | None
    ) -> torch.Tensor:
        if scale is None:
            return source
        largest = torch.finfo(dtype).max
        return (source.float() / scale).clamp_(-largest, largest).to(dtype)

    def by_block() -> None:
        place = (slots // block_size, slots % block_size)
        for source, cache, scale in sides:
            cache[place] = stored(source, cache.dtype, scale)

    yield Contender("torch", by_block)
    if not given["key_cache"].is_contiguous():
        return
    flat = [(source, cache.flatten(0, 1), scale) for source, cache, scale in sides]

    def by_slot() -> None:
        for source, cache, scale in flat:
            cache[slots] = stored(source, cache.dtype, scale)

    def by_index_copy() -> None:
        for source, cache, _ in flat:
            cache.index_copy_(0, slots, source)

    yield Contender("torch", by_slot)
    if given["kv_cache_dtype"] == "auto":
        yield Contender("torch", by_index_copy)
