"""Gives the layers of transformers' `DynamicCache` room to grow in place.

A layer's `keys` and `values` are what they would be without Ferrule, padding included, so any code
may use the cache between steps. Assigning to either makes the layer a plain one again. A room is
only ever appended to, so views of it never change.
"""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ferrule.transformers._weights import DeclinedError, Layer

PAGE = 128
# These want dense NHD pages. Others get HND, where a page may start at any token.
DENSE_PAGE_DEVICES = ("npu",)


class Form(NamedTuple):
    batch: int
    heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device


class Room:
    """Memory for one layer's keys and values, with a slot for each column of the batch."""

    def __init__(self, form: Form, capacity: int) -> None:
        batch, heads, size, dtype, device = self.form = form
        self.is_dense = device.type in DENSE_PAGE_DEVICES
        self.capacity = capacity = capacity + (-capacity % PAGE if self.is_dense else 0)
        self.used = 0
        self._slot_stride = heads * size if self.is_dense else size
        self._head_stride = size if self.is_dense else capacity * size
        self.slots_between_rows = capacity if self.is_dense else heads * capacity
        row = heads * capacity * size
        spare = 0 if self.is_dense else PAGE * size  # For a page that starts at the last slot.
        with torch.inference_mode(False):  # Later steps may be outside that mode.
            self._memory = torch.empty((2, batch * row + spare), dtype=dtype, device=device)
        self.columns = self._memory.as_strided(
            (2, batch, heads, capacity, size),
            (batch * row + spare, row, self._head_stride, self._slot_stride, 1),
        )
        self._pages: dict[int, tuple[Tensor, ...]] = {}
        self.writable = self.pages(PAGE) if self.is_dense else self.columns.swapaxes(2, 3).unbind()

    def slots_between_pages(self, length: int) -> int:
        return length if self.is_dense else 1

    def pages(self, length: int) -> tuple[Tensor, ...]:
        """The keys and the values, as `paged_attention` reads them."""
        if length not in self._pages:
            batch, heads, size = self.form[:3]
            step = self.slots_between_pages(length)
            count = ((batch - 1) * self.slots_between_rows + self.capacity) // step
            self._pages[length] = self._memory.as_strided(
                (2, count, length, heads, size),
                (
                    self._memory.stride(0),
                    step * self._slot_stride,
                    self._slot_stride,
                    self._head_stride,
                    1,
                ),
            ).unbind()
        return self._pages[length]


def _half(name: str, index: int) -> property:
    def view(layer: "RoomyLayer") -> Tensor:
        room = layer.room
        return room.columns[index, :, :, room.used - layer.held : room.used]

    def assign(layer: "RoomyLayer", tensor: Tensor | None) -> None:
        layer.__dict__, layer.__class__ = layer.plain_state(), layer.plain
        setattr(layer, name, tensor)

    return property(view, assign)


class RoomyLayer(DynamicLayer):
    plain: ClassVar[Any] = DynamicLayer
    room: Room
    held: int  # How many of the room's last columns the layer shows.
    keys = _half("keys", 0)
    values = _half("values", 1)

    def plain_state(self) -> dict[str, Any]:
        state = vars(self) | {"keys": self.keys, "values": self.values}
        del state["room"], state["held"]
        return state

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.plain_state()
        for name in ("keys", "values"):  # A view would be saved with its room's unwritten memory.
            state[name] = state[name].clone()
        return object.__new__, (self.plain,), state

    def get_seq_length(self) -> int:
        return self.held


class SlidingRoomyLayer(DynamicSlidingWindowLayer, RoomyLayer):
    plain = DynamicSlidingWindowLayer


_ROOMY = {kind.plain: kind for kind in (RoomyLayer, SlidingRoomyLayer)}


def length_of(cache: Any, layers: list[Layer], form: Form) -> int:
    """How many columns the cache has seen. Declines one that `extend` cannot serve."""
    if type(cache) is not DynamicCache or cache.offloading:
        raise DeclinedError(f"the cache is a {type(cache).__name__}, or is offloaded")
    if not cache.layers and cache.layer_class_to_replicate is DynamicLayer:
        cache.layers.extend(DynamicLayer() for _ in layers)
    length = cache.get_seq_length()
    if len(cache.layers) < len(layers):
        raise DeclinedError("the cache has too few layers")
    stored: Any
    for stored, layer in zip(cache.layers, layers, strict=False):
        if isinstance(stored, RoomyLayer):
            fits = stored.room.form == form
        elif type(stored) in _ROOMY:
            fits = length == 0 or all(
                _form_of(half) == form for half in (stored.keys, stored.values)
            )
        else:
            raise DeclinedError(f"the cache has a {type(stored).__name__}")
        if stored.is_sliding and stored.sliding_window != layer.window:
            fits = False
        if not fits or stored.get_seq_length() != length:
            raise DeclinedError("the cache is of another batch, model, type or device")
    return int(length)


def _form_of(tensor: Tensor | None) -> Form | None:
    if tensor is None or tensor.ndim != 4:
        return None
    batch, heads, _, size = tensor.shape
    return Form(batch, heads, size, tensor.dtype, tensor.device)


def extend(layer: Any, form: Form, count: int, most_later: int) -> Room:
    """Add columns to a layer, for the caller to fill. At most `most_later` more are expected."""
    if not isinstance(layer, RoomyLayer) or layer.room.used + count > layer.room.capacity:
        _move(layer, form, count, most_later)
    room: Room = layer.room
    room.used += count
    layer.held += count
    if layer.is_sliding:
        layer.cumulative_length += count
        if not getattr(layer, "record_past", False):
            layer.held = min(layer.held, layer.sliding_window - 1)
    return room


def _move(layer: Any, form: Form, count: int, most_later: int) -> None:
    held = layer.keys.shape[2] if layer.get_seq_length() else 0
    room = Room(form, held + count + min(most_later, max(PAGE, (held + count) // 8)))
    room.used = held
    if held:
        room.columns[0, :, :, :held] = layer.keys
        room.columns[1, :, :, :held] = layer.values
    if not layer.is_initialized:
        layer.lazy_initialization(*room.columns[:, :, :, :0])
    if not isinstance(layer, RoomyLayer):
        del layer.keys, layer.values
        layer.__class__ = _ROOMY[type(layer)]
    layer.room, layer.held = room, held
