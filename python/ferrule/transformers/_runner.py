"""Takes a batch from tokens to logits."""

import sys
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

import ferrule
from ferrule.transformers._batch import Array, Batch
from ferrule.transformers._cache import Form, Room, extend
from ferrule.transformers._decoder import Rotation, States, decode
from ferrule.transformers._weights import DeclinedError, Weights

_FIXED_ROPES = ("default", "linear", "yarn", "llama3")  # Others change with the longest position.
_ROTATIONS_AHEAD = 64


class Runner:
    """Serves one call of `forward`, or the `most_steps` steps of one `generate`."""

    def __init__(self, weights: Weights, most_steps: int | None = None) -> None:
        self.weights = weights
        self._steps_left = most_steps or sys.maxsize
        self._decoding_states: States | None = None

    def form(self, size: int) -> Form:
        weights = self.weights
        return Form(size, weights.kv_heads, weights.head_size, weights.dtype, weights.device)

    def logits(
        self, batch: Batch, embedded: Tensor, rotation: Rotation, cache: Any, wanted: Tensor | None
    ) -> Tensor:
        """Add a batch to the cache. Return `[batch, wanted tokens of a row, vocabulary]`."""
        weights = self.weights
        expected = (batch.size, batch.count, weights.width), weights.dtype, weights.device
        if (embedded.shape, embedded.dtype, embedded.device) != expected:
            raise DeclinedError("the embeddings have a shape, type or device of their own")
        rooms = self._rooms(batch, cache)
        final = decode(weights, self._states(batch, embedded), batch, rooms, rotation, wanted)
        final = final.view(batch.size, -1, weights.width)
        if weights.head is None:
            logits: Tensor = weights.head_module(final.clone())
            return logits
        return ferrule.linear(final, *weights.head)

    def cos_sin(self, positions: Array) -> Tensor:
        """A row for each position, from the model's own module, whatever its scaling."""
        device = self.weights.device
        in_f32 = torch.empty(0, dtype=torch.float32, device=device)
        cos, sin = self.weights.rotary(
            in_f32, torch.tensor(positions.reshape(1, -1), device=device)
        )
        half = cos.shape[2] // 2
        return torch.cat([cos[0, :, :half], sin[0, :, :half]], 1)

    def rotations_from(self, positions: Array) -> Iterator[Rotation]:
        """For steps of one token a row."""
        ahead = _ROTATIONS_AHEAD if self.weights.rotary.rope_type in _FIXED_ROPES else 1
        positions = positions + np.arange(ahead)[:, None]
        rows = torch.arange(positions.size, device=self.weights.device).view(ahead, -1).unbind()
        while True:
            yield from zip(rows, repeat(self.cos_sin(positions)))
            positions += ahead

    def _rooms(self, batch: Batch, cache: Any) -> Iterable[Room]:
        form = self.form(batch.size)
        if cache is None:
            room = Room(form, batch.count)
            room.used = batch.count
            return repeat(room)
        self._steps_left -= 1
        later = self._steps_left if self._steps_left >= 0 else sys.maxsize
        return (extend(layer, form, batch.count, later) for layer in cache.layers)

    def _states(self, batch: Batch, embedded: Tensor) -> States:
        x = embedded.flatten(0, 1)
        if batch.skipped is not None:
            x = x[batch.upload(batch.rows * batch.count + batch.columns)]
        states = self._decoding_states
        if states is None or states.x.shape != x.shape:
            states = States(self.weights, x.new_empty(x.shape), x.new_empty(x.shape))
        self._decoding_states = states if batch.count == 1 else None
        states.x.copy_(x)
        states.residual.zero_()
        return states
