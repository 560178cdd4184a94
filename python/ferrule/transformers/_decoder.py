"""The decoder that every family shares, on Ferrule's operators."""

from collections.abc import Iterable

from torch import Tensor

from ferrule import (
    fused_add_rms_norm,
    linear,
    paged_attention,
    rms_norm,
    rope_and_cache,
    silu_and_mul,
)
from ferrule.transformers._batch import Addresses, Batch, pieces_of
from ferrule.transformers._cache import Room
from ferrule.transformers._weights import Layer, Projection, Weights

Rotation = tuple[Tensor, Tensor]  # Each token's row in a table of cosines and sines, and the table.


class Piece:
    """Some tokens' states, and the buffers that every layer uses for them.

    Each half of a layer adds x to residual, and leaves its own result in x.
    """

    def __init__(self, weights: Weights, x: Tensor, residual: Tensor, memory: Tensor) -> None:
        self.x, self.residual = x, residual
        tokens, size, mlp_width = len(x), weights.head_size, weights.mlp_width
        widths = [heads * size for heads in (weights.heads, weights.kv_heads, weights.kv_heads)]
        qkv, self._flat_attended = _carve(memory, tokens, [sum(widths), widths[0]])
        apart = qkv.split(widths, 1)
        self._query, self._key, self._value, self._attended = (
            flat.view(tokens, -1, size) for flat in (*apart, self._flat_attended)
        )
        self._gate_up, self._gated = _carve(memory, tokens, [2 * mlp_width, mlp_width])
        # By how many projections write them.
        self._qkv_parts = {1: (qkv,), 3: apart}
        self._gate_up_parts = {1: (self._gate_up,), 2: self._gate_up.chunk(2, 1)}

    def attend(
        self, layer: Layer, room: Room, addresses: Addresses, positions: Tensor, cos_sin: Tensor
    ) -> None:
        x, query, key = self.x, self._query, self._key
        slots, page_length, table, lengths, starts = addresses
        fused_add_rms_norm(x, self.residual, *layer.attention_norm)
        _project(x, layer.query_key_value, self._qkv_parts)
        if layer.head_norms:
            rms_norm(query, *layer.head_norms[0], out=query)
            rms_norm(key, *layer.head_norms[1], out=key)
        keys, values = room.writable
        rope_and_cache(positions, query, key, self._value, cos_sin, True, keys, values, slots)
        keys, values = room.pages(page_length)
        paged_attention(
            query,
            keys,
            values,
            table,
            lengths,
            starts,
            scale=layer.scale,
            window=layer.window,
            out=self._attended,
        )
        linear(self._flat_attended, layer.output[0], layer.output[1], out=x)

    def feed_forward(self, layer: Layer) -> None:
        x = self.x
        fused_add_rms_norm(x, self.residual, *layer.mlp_norm)
        _project(x, layer.gate_up, self._gate_up_parts)
        silu_and_mul(self._gate_up, out=self._gated)
        linear(self._gated, layer.down[0], layer.down[1], out=x)


def _project(
    x: Tensor, projections: list[Projection], parts: dict[int, tuple[Tensor, ...]]
) -> None:
    outs = parts[len(projections)]
    for index, (weight, bias) in enumerate(projections):
        linear(x, weight, bias, out=outs[index])


def _carve(memory: Tensor, tokens: int, widths: list[int]) -> list[Tensor]:
    sizes = [tokens * width for width in widths]
    return [part.view(tokens, -1) for part in memory[: sum(sizes)].split(sizes)]


class States:
    """The states of a step's tokens. Their pieces share one set of buffers."""

    def __init__(self, weights: Weights, x: Tensor, residual: Tensor) -> None:
        self.x, self.residual = x, residual
        parts = pieces_of(len(x))
        attention_width = 2 * (weights.heads + weights.kv_heads) * weights.head_size
        memory = x.new_empty(parts[0].stop * max(attention_width, 3 * weights.mlp_width))
        self.pieces = [Piece(weights, x[part], residual[part], memory) for part in parts]


def decode(
    weights: Weights,
    states: States,
    batch: Batch,
    rooms: Iterable[Room],
    rotation: Rotation,
    wanted: Tensor | None,
) -> Tensor:
    """Return the final, normed states of the wanted tokens, or of all."""
    positions, cos_sin = [rotation[0][part] for part in batch.pieces], rotation[1]
    last = weights.layers[-1]
    for layer, room in zip(weights.layers, rooms, strict=False):
        for piece, addresses, rows in zip(states.pieces, batch.addresses(room), positions):  # noqa: B905
            piece.attend(layer, room, addresses, rows, cos_sin)
        batch.fill_skipped(room)
        if layer is last and wanted is not None:
            states = States(weights, states.x[wanted], states.residual[wanted])
        for piece in states.pieces:
            piece.feed_forward(layer)
    fused_add_rms_norm(states.x, states.residual, *weights.norm)
    return states.x
