"""Philox4x32-10 and the dropout mask, written plainly."""

from collections.abc import Callable

import numpy as np

from ferrule._specs.arena import Array, Shape

# Which elements dropout keeps, given the shape, dropout_prob, seed and offset.
Keeps = Callable[[Shape, float, int, int], Array]

_LOW = np.uint64(0xFFFFFFFF)
_HALF = np.uint64(32)


def philox(seed: int, offset: int, indices: Array) -> Array:
    """Return the four 32-bit words of each block."""
    offsets = np.full(indices.shape, offset % 2**64, np.uint64)
    words = [indices & _LOW, indices >> _HALF, offsets & _LOW, offsets >> _HALF]
    for round_ in range(10):
        key0 = np.uint64((seed + 0x9E3779B9 * round_) % 2**32)
        key1 = np.uint64(((seed >> 32) + 0xBB67AE85 * round_) % 2**32)
        first, second = words[0] * np.uint64(0xD2511F53), words[2] * np.uint64(0xCD9E8D57)
        words = [
            (second >> _HALF) ^ words[1] ^ key0,
            second & _LOW,
            (first >> _HALF) ^ words[3] ^ key1,
            first & _LOW,
        ]
    return np.stack(words, -1).astype("<u4")


def draws(shape: Shape, seed: int, offset: int) -> Array:
    """Return each element's uniform 32-bit draw."""
    count = int(np.prod(shape))
    blocks = np.arange(-(-count // 8), dtype=np.uint64)
    high, low = (
        philox(seed, offset, indices).view("<u2").ravel()[:count].astype(np.int64)
        for indices in (blocks, blocks | np.uint64(2**63))
    )
    return (high << 16 | low).reshape(shape)


def keeps(shape: Shape, dropout_prob: float, seed: int, offset: int) -> Array:
    return np.asarray(draws(shape, seed, offset) >= int(dropout_prob * 2**32))
