"""Turns a padded batch into the tokens to compute, and the slots and pages of their keys.

All of it is worked out on the host, once a step.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ferrule.transformers._cache import PAGE, Room

Array = NDArray[Any]

MOST_TOKENS_AT_ONCE = 2048  # Bounds the working memory of a long prompt.
_HOST_LENGTH_DEVICES = ("npu",)


class Addresses(NamedTuple):
    """Where some tokens' keys go, and which keys they see."""

    slots: Tensor
    page_length: int
    block_table: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor | None


class Batch:
    """`count` new columns of `size` rows, less the first `skipped[row]` of each.

    mask is None if it hides nothing. Otherwise its last columns are the new ones.
    """

    def __init__(
        self, size: int, count: int, mask: Array | None, skipped: Array | None, device: torch.device
    ) -> None:
        self.size, self.count, self.mask, self.device = size, count, mask, device
        self.skipped = skipped
        if skipped is None:
            self.rows, self.columns = np.divmod(np.arange(size * count), count)
        else:
            self.rows, self.columns = np.nonzero(np.arange(count) >= skipped[:, None])
        self.pieces = pieces_of(len(self.rows))
        self._addresses: dict[tuple[int, int], list[Addresses]] = {}

    def upload(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def tokens_at(self, columns: Array) -> Array:
        """For each row, the computed tokens that stand for these columns."""
        skipped = np.zeros(self.size, int) if self.skipped is None else self.skipped
        starts = np.cumsum(self.count - skipped) - self.count
        tokens: Array = starts[:, None] + np.maximum(columns, skipped[:, None])
        return tokens.ravel()

    def fill_skipped(self, room: Room) -> None:
        if self.skipped is not None:
            new = room.columns[:, :, :, room.used - self.count : room.used]
            for row, skipped in enumerate(self.skipped.tolist()):
                new[:, row, :, :skipped] = new[:, row, :, skipped : skipped + 1]

    def addresses(self, room: Room) -> list[Addresses]:
        """One for each piece. The room's last columns are the new ones."""
        key = room.capacity, room.used
        if key not in self._addresses:
            self._addresses[key] = self._locate(room)
        return self._addresses[key]

    def _locate(self, room: Room) -> list[Addresses]:
        rows, columns = self.rows, self.columns + (room.used - self.count)
        page_length, page_starts = PAGE, np.arange(0, room.used, PAGE)
        lengths = columns + 1
        if self.mask is not None:
            mask = self.mask[:, -room.used :]
            lengths = mask.cumsum(1)[rows, columns]
            page_starts = page_starts + mask.argmax(1)[:, None]
            has_gaps = (mask[:, 1:] > mask[:, :-1]).sum(1) + mask[:, 0] > 1
            if has_gaps.any() or (room.is_dense and not mask[:, 0].all()):
                page_length, page_starts = 1, np.argsort(~mask, kind="stable")
        table = page_starts + np.arange(self.size)[:, None] * room.slots_between_rows
        table //= room.slots_between_pages(page_length)
        slots = rows * room.capacity + columns
        upload_lengths = (
            torch.from_numpy if self.device.type in _HOST_LENGTH_DEVICES else self.upload
        )

        def locate(piece: slice) -> Addresses:
            owners, seen, starts = rows[piece], lengths[piece], None
            if self.count > 1:
                # A token joins the sequence before it if it sees one more key. Padding does not.
                joins = (np.diff(owners) == 0) & (np.diff(seen) == 1) & (seen[:-1] > 0)
                ends = np.flatnonzero(np.append(~joins, True))
                owners, seen, starts = owners[ends], seen[ends], np.append(0, ends + 1)
            return Addresses(
                self.upload(slots[piece]),
                page_length,
                self.upload(table[owners]),
                upload_lengths(seen),
                None if starts is None else upload_lengths(starts),
            )

        return [locate(piece) for piece in self.pieces]


def pieces_of(tokens: int) -> list[slice]:
    """Even pieces, of which only the last may be shorter."""
    count = -(-tokens // MOST_TOKENS_AT_ONCE)
    length = -(-tokens // count)
    return [slice(start, start + length) for start in range(0, tokens, length)]


def repeated_padding(mask: Array, *inputs: Array) -> Array | None:
    """How many new columns of each row need not be computed, or None if there are none.

    Padding on the left sees no key. So where its tokens and positions repeat, its results do too.
    """
    count = inputs[0].shape[1]
    repeats = ~np.logical_or.accumulate(mask, 1)[:, -count:][:, 1:]
    for array in inputs:
        repeats &= array[:, 1:] == array[:, :-1]
    skipped: Array = np.logical_and.accumulate(repeats, 1).sum(1)
    return skipped if skipped.any() else None
