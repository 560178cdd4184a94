"""The model and its paged cache, for generate.py. The same code runs on every device."""

from collections.abc import Container, Iterator, Sequence
from itertools import accumulate

import numpy as np
from devices import Tensor
from llama_model import Model

import ferrule

BLOCK_SIZE = 16


class Batch:
    """Sequences that share a paged cache. Each has its blocks from the start."""

    def __init__(self, model: Model, capacities: Sequence[int], temperature: float = 0) -> None:
        self.model, self.temperature, device = model, temperature, model.device
        counts = [-(-capacity // BLOCK_SIZE) for capacity in capacities]
        # Entries past a sequence's own blocks are never read.
        self.block_table = np.add.outer(np.cumsum([0, *counts[:-1]]), np.arange(max(counts)))
        self.lengths = np.zeros(len(counts), np.int64)
        self.cos_sin = device.put(model.cos_sin_table(max(capacities)))

        page = (model.kv_heads, BLOCK_SIZE) if device.heads_first else (BLOCK_SIZE, model.kv_heads)
        shape = (len(model.layers), 2, sum(counts), *page, model.head_size)
        caches = device.empty(shape, model.dtype)
        self.caches = list(map(tuple, caches.swapaxes(3, 4) if device.heads_first else caches))

        # A row with slot -1 and length 0 neither writes nor reads the cache.
        zeros = np.zeros_like(self.lengths)
        padding = {"tokens": zeros, "positions": zeros, "slots": zeros - 1, "lengths": zeros}
        self.replay = device.capture(self.forward, padding | {"blocks": self.block_table})

    def step(self, new_tokens: dict[int, list[int]]) -> dict[int, int]:
        """Append tokens to some sequences, by index. Return the token that follows in each."""
        active, counts = list(new_tokens), [len(tokens) for tokens in new_tokens.values()]
        starts = np.array([0, *accumulate(counts)])
        owners = np.repeat(active, counts)
        positions = self.lengths[owners] + np.arange(len(owners)) - np.repeat(starts[:-1], counts)
        pages, offsets = np.divmod(positions, BLOCK_SIZE)
        self.lengths[active] += counts
        inputs = {
            "tokens": np.concatenate(list(new_tokens.values())),
            "positions": positions,
            "slots": self.block_table[owners, pages] * BLOCK_SIZE + offsets,
            "blocks": self.block_table[active],
            "lengths": self.lengths[active],
        }
        decoding = max(counts) == 1
        if not decoding:
            inputs |= {"starts": starts, "last": starts[1:] - 1}
        if decoding and self.replay:
            chosen = self.replay(inputs)
        else:
            chosen = self.model.device.run(self.forward, inputs)
        return dict(zip(active, chosen.tolist(), strict=True))

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        slots: Tensor,
        blocks: Tensor,
        lengths: Tensor,
        starts: Tensor | None = None,
        last: Tensor | slice = np.s_[:],
    ) -> Tensor:
        """By default each sequence has one token. No value is read here, so a graph can hold it."""
        model, sequences = self.model, (blocks, lengths, starts)
        rows, heads, kv_heads = len(tokens), model.heads, model.kv_heads

        def buffer(*shape: int) -> Tensor:
            return model.device.empty((rows, *shape), model.dtype)

        # Every layer works in the same few buffers.
        residual = model.embedding[tokens]
        x = buffer(residual.shape[1])
        x[...] = 0
        qkv = buffer(heads + 2 * kv_heads, model.head_size)
        q, k, v = qkv[:, :heads], qkv[:, heads:-kv_heads], qkv[:, -kv_heads:]
        attended = buffer(heads, model.head_size)
        flat_qkv, flat_attended = qkv.reshape(rows, -1), attended.reshape(rows, -1)
        gate_up, gated = buffer(2 * model.mlp_size), buffer(model.mlp_size)

        for layer, (keys, values) in zip(model.layers, self.caches, strict=True):
            ferrule.fused_add_rms_norm(x, residual, layer.attention_norm, model.eps)
            ferrule.linear(x, layer.qkv, layer.qkv_bias, out=flat_qkv)
            ferrule.rope_and_cache(positions, q, k, v, self.cos_sin, True, keys, values, slots)
            ferrule.paged_attention(q, keys, values, *sequences, window=model.window, out=attended)
            ferrule.linear(flat_attended, layer.output, layer.output_bias, out=x)
            ferrule.fused_add_rms_norm(x, residual, layer.mlp_norm, model.eps)
            ferrule.linear(x, layer.gate_up, layer.gate_up_bias, out=gate_up)
            ferrule.silu_and_mul(gate_up, out=gated)
            ferrule.linear(gated, layer.down, layer.down_bias, out=x)

        x = x[last]
        ferrule.fused_add_rms_norm(x, residual[last], model.final_norm, model.eps)
        # With no seed, every call and every replay draws afresh.
        return ferrule.sample(ferrule.linear(x, model.head), self.temperature)


def generate(
    model: Model,
    prompts: Sequence[list[int]],
    stop_tokens: Container[int],
    max_tokens: int,
    temperature: float = 0,
) -> Iterator[dict[int, int]]:
    """Yield each step's tokens, by the index of their prompt."""
    batch = Batch(model, [len(prompt) + max_tokens for prompt in prompts], temperature)
    pending = dict(enumerate(prompts))
    for _ in range(max_tokens):
        yield (chosen := batch.step(pending))
        pending = {i: [token] for i, token in chosen.items() if token not in stop_tokens}
        if not pending:
            return
