"""Generate text with a Llama-family checkpoint, on NumPy arrays and Ferrule's operators alone.

    python examples/generate.py HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is"

Needs safetensors and tokenizers, and huggingface_hub (which tokenizers brings) for a hub name.
Several prompts run as one batch over one paged cache.
"""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import ml_dtypes
import numpy as np
from llama_checkpoint import Array, Checkpoint, CheckpointError
from tokenizers.decoders import DecodeStream

import ferrule

BLOCK_SIZE = 16
DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16}


class Batch:
    """Sequences that share a paged cache. Each has its blocks from the start."""

    def __init__(self, model: Checkpoint, capacities: Sequence[int]) -> None:
        self.model = model
        counts = [-(-capacity // BLOCK_SIZE) for capacity in capacities]
        # Entries past a sequence's own blocks are never read.
        self.block_table = np.add.outer(np.cumsum([0, *counts[:-1]]), np.arange(max(counts)))
        self.lengths = np.zeros(len(counts), np.int64)
        shape = (len(model.layers), 2, sum(counts), model.kv_heads, BLOCK_SIZE, model.head_size)
        self.caches = [tuple(pair) for pair in np.empty(shape, model.dtype).swapaxes(3, 4)]
        self.cos_sin = model.cos_sin_table(max(capacities))

    def step(self, new_tokens: dict[int, list[int]]) -> Array:
        """Append tokens to some sequences, by index. Return the logits of what follows in each."""
        model, active = self.model, list(new_tokens)
        counts = [len(tokens) for tokens in new_tokens.values()]
        starts = np.array([0, *accumulate(counts)])
        owners = np.repeat(active, counts)
        positions = self.lengths[owners] + np.arange(len(owners)) - np.repeat(starts[:-1], counts)
        slots = (
            self.block_table[owners, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        )
        self.lengths[active] += counts
        sequences = (self.block_table[active], self.lengths[active], starts)

        # Every layer works in the same few buffers.
        residual = model.embedding[np.concatenate(list(new_tokens.values()))]
        x = np.zeros_like(residual)
        rows, heads, kv_heads = len(x), model.heads, model.kv_heads
        qkv = np.empty((rows, heads + 2 * kv_heads, model.head_size), x.dtype)
        q, k, v = qkv[:, :heads], qkv[:, heads:-kv_heads], qkv[:, -kv_heads:]
        attended = np.empty_like(q)
        flat_qkv, flat_attended = qkv.reshape(rows, -1), attended.reshape(rows, -1)
        gate_up = np.empty((rows, 2 * model.mlp_size), x.dtype)
        gated = np.empty((rows, model.mlp_size), x.dtype)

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

        last: Array = x[starts[1:] - 1]
        ferrule.fused_add_rms_norm(last, residual[starts[1:] - 1], model.final_norm, model.eps)
        return ferrule.linear(last, model.head)


def generate(
    model: Checkpoint, prompts: Sequence[list[int]], max_tokens: int, temperature: float = 0
) -> Iterator[dict[int, int]]:
    """Yield each step's tokens, by the index of their prompt. A sequence ends on a stop token."""
    batch = Batch(model, [len(prompt) + max_tokens for prompt in prompts])
    pending = dict(enumerate(prompts))
    for _ in range(max_tokens):
        tokens = ferrule.sample(batch.step(pending), temperature).tolist()
        chosen = dict(zip(pending, tokens, strict=True))
        yield chosen
        pending = {i: [token] for i, token in chosen.items() if token not in model.stop_tokens}
        if not pending:
            return


def stream(model: Checkpoint, prompts: Sequence[list[int]], **settings: Any) -> None:
    """Print the first continuation as it comes, and then the others, a blank line before each."""
    decoders = [DecodeStream(prompt, skip_special_tokens=True) for prompt in prompts]
    texts = [""] * len(prompts)
    times, counts = [time.perf_counter()], []
    for chosen in generate(model, prompts, **settings):
        times.append(time.perf_counter())
        counts.append(len(chosen))
        for index, token in chosen.items():
            if token not in model.stop_tokens:
                texts[index] += decoders[index].step(model.tokenizer, token) or ""
        print(texts[0], end="", flush=True)
        texts[0] = ""
    print(*texts, sep="\n\n", flush=True)
    phases = {
        "prompt": (sum(map(len, prompts)), times[1] - times[0]),
        "decode": (sum(counts[1:]), times[-1] - times[1]),
    }
    for name, (count, seconds) in phases.items():
        if count:
            print(f"{name}: {count} tokens, {count / seconds:.1f} tokens/s", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument(
        "prompts", nargs="+", metavar="prompt", help="taken as it is, with no chat template"
    )
    parser.add_argument("--max-tokens", type=int, default=64, metavar="N", help="by default 64")
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        help="by default bfloat16 if the checkpoint is, and otherwise float32",
    )
    parser.add_argument(
        "--temperature", type=float, default=0, metavar="T", help="by default 0: greedy"
    )
    options = parser.parse_intermixed_args()
    if options.max_tokens < 1 or not 0 <= options.temperature < np.inf:
        parser.error("--max-tokens must be 1 or more, and --temperature 0 or more")
    try:
        model = Checkpoint(options.model, DTYPES.get(options.dtype))
        prompts = [model.encode(text, options.max_tokens) for text in options.prompts]
    except CheckpointError as error:
        sys.exit(f"{parser.prog}: {error}")
    stream(model, prompts, max_tokens=options.max_tokens, temperature=options.temperature)


if __name__ == "__main__":
    main()
