"""One attention step at Llama-3-8B's shapes, through Ferrule and through NumPy.

It checks each of Ferrule's results against the NumPy code in float64, and times both in float32.
"""

import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ferrule

Array = NDArray[Any]
TOKENS, HEADS, KV_HEADS, HEAD_SIZE, ROPE_BASE = 512, 32, 8, 128, 500_000
BLOCKS, BLOCK_SIZE = 64, 16
DROPOUT = 0.1

rng = np.random.default_rng(0)
positions = np.arange(TOKENS)
slots = rng.permutation(BLOCKS * BLOCK_SIZE)[:TOKENS]
places = np.divmod(slots, BLOCK_SIZE)
angles = np.outer(positions, ROPE_BASE ** (-np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE))
cos_sin_cache = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
causal_mask = np.triu(np.full((TOKENS, TOKENS), -np.inf, np.float32), 1)


class Step:
    """The step's tensors. Query, key and value are slices of one projection, as in an engine."""

    def __init__(self, qkv: Array) -> None:
        self.query, self.key, self.value = np.split(qkv, [HEADS, HEADS + KV_HEADS], axis=1)
        self.keys, self.values = np.zeros((2, BLOCKS, BLOCK_SIZE, KV_HEADS, HEAD_SIZE), qkv.dtype)
        self.scores, self.weights = np.zeros((2, HEADS, TOKENS, TOKENS), qkv.dtype)

    def run(self) -> Array:
        self.rotary_embedding()
        self.reshape_and_cache_flash()
        keys, values = (
            cache[places].repeat(HEADS // KV_HEADS, 1) for cache in (self.keys, self.values)
        )
        self.scores[...] = self.query.swapaxes(0, 1) @ keys.transpose(1, 2, 0) / HEAD_SIZE**0.5
        self.causal_softmax()
        return np.asarray(self.weights @ values.swapaxes(0, 1))

    def rotary_embedding(self) -> None:
        cos, sin = np.split(cos_sin_cache[positions, None], 2, -1)
        for heads in (self.query, self.key):
            a, b = np.split(heads, 2, -1)
            a[...], b[...] = a * cos - b * sin, b * cos + a * sin

    def reshape_and_cache_flash(self) -> None:
        self.keys[places], self.values[places] = self.key, self.value

    def causal_softmax(self) -> None:
        weights = np.add(self.scores, causal_mask, out=self.weights)
        weights -= weights.max(-1, keepdims=True)
        np.exp(weights, out=weights)
        weights /= weights.sum(-1, keepdims=True)

    def softmax_dropout(self) -> Array:
        """What training would do in place of causal_softmax."""
        self.causal_softmax()
        kept = rng.random(self.weights.shape, np.float32) >= DROPOUT
        return np.asarray(self.weights * kept / (1 - DROPOUT))


class FerruleStep(Step):
    def rotary_embedding(self) -> None:
        ferrule.rotary_embedding(positions, self.query, self.key, HEAD_SIZE, cos_sin_cache, True)

    def reshape_and_cache_flash(self) -> None:
        ferrule.reshape_and_cache_flash(self.key, self.value, self.keys, self.values, slots)

    def causal_softmax(self) -> None:
        ferrule.causal_softmax(self.scores, out=self.weights)

    def softmax_dropout(self) -> Array:
        return ferrule.softmax_dropout(self.scores, DROPOUT, mask=causal_mask)


def relative_error(actual: Array, exact: Array) -> float:
    return float(np.linalg.norm(actual - exact) / np.linalg.norm(exact))


def milliseconds(function: Callable[[], object]) -> float:
    return 1e3 * min(timeit.repeat(function, number=1, repeat=10))


def main() -> int:
    qkv = rng.standard_normal((TOKENS, HEADS + 2 * KV_HEADS, HEAD_SIZE), np.float32)
    ours, plain, exact = FerruleStep(qkv.copy()), Step(qkv.copy()), Step(qkv.astype(np.float64))
    output, _, exact_output = ours.run(), plain.run(), exact.run()
    dropped = ours.softmax_dropout()
    errors = {
        "rotary_embedding": relative_error(ours.query, exact.query),
        "reshape_and_cache_flash": relative_error(ours.keys, exact.keys),
        "causal_softmax": relative_error(ours.weights, exact.weights),
        "softmax_dropout": relative_error(dropped, exact.weights * (dropped > 0) / (1 - DROPOUT)),
    }
    drop_rate = 1 - np.count_nonzero(dropped) / np.count_nonzero(exact.weights)

    print(
        f"Llama-3-8B attention: {TOKENS} tokens, {HEADS}:{KV_HEADS} heads of {HEAD_SIZE}, float32"
    )
    print(
        f"Ferrule {ferrule.__version__}, {ferrule.cpu_target()}, {ferrule.num_threads()} threads\n"
    )
    print(f"{'':<24}{'Ferrule':>10}{'NumPy':>11}{'speed-up':>10}{'error':>9}")
    time.sleep(0.5)  # The matrix products' threads are still spinning.
    for name, error in errors.items():
        fast, slow = (milliseconds(getattr(step, name)) for step in (ours, plain))
        print(f"{name:<24}{fast:>7.2f} ms{slow:>8.2f} ms{slow / fast:>9.1f}x{error:>9.0e}")

    output_error = relative_error(output, exact_output)
    print(f"\nAttention output: error {output_error:.0e}. Dropout: {drop_rate:.2%} dropped.")
    within = [error < 1e-5 for error in (output_error, *errors.values())]
    right = all(within) and abs(drop_rate - DROPOUT) < 1e-3
    print("All results match float64." if right else "MISMATCH with float64.")
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
