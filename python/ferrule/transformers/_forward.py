"""A causal language model's `forward`: its arguments, and its result."""

import sys
from dataclasses import fields
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

import ferrule
from ferrule.transformers._batch import Array, Batch, repeated_padding
from ferrule.transformers._cache import Form, Room, extend, length_of
from ferrule.transformers._decoder import States, decode
from ferrule.transformers._weights import DeclinedError, Weights

# transformers renamed `past_key_values`.
CACHE = fields(CausalLMOutputWithPast)[2].name
_LOSS_ARGUMENTS = {"num_items_in_batch", "shift_labels", "ignore_index"}
_RECORDINGS = ("output_attentions", "output_hidden_states")


class Runner:
    """Runs the steps of one `generate`, or a single call, for which the modules are looked at once."""

    def __init__(self, weights: Weights, most_steps: int | None = None) -> None:
        self.weights = weights
        self._steps_left = most_steps or sys.maxsize
        self._windows = {layer.window for layer in weights.layers} - {None}
        self._decoding_states: States | None = None

    def forward(
        self,
        model: Any,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: Any = 0,
        past_key_values: Any = None,
        cache_position: Tensor | None = None,
        return_dict: bool | None = None,
        **others: Any,
    ) -> Any:
        weights, config = self.weights, self.weights.config
        self._check_modes(others)
        size, count = self._shape_of(input_ids, inputs_embeds, position_ids)
        cache = past_key_values if cache is None else cache
        if cache is None and (config.use_cache if use_cache is None else use_cache):
            cache = DynamicCache(config=config)
        form = Form(size, weights.kv_heads, weights.head_size, weights.dtype, weights.device)
        past = 0 if cache is None else length_of(cache, weights.layers, form)
        if cache_position is not None and cache_position.tolist() != [*range(past, past + count)]:
            raise DeclinedError("cache_position does not follow the cache")
        kept = _kept_columns(logits_to_keep, count)
        mask = self._read_mask(attention_mask, (size, past + count), past + kept)
        if position_ids is None:
            positions = np.arange(past, past + count)[None]
        else:
            positions = position_ids.numpy(force=True)
            if count > 1 and attention_mask is None and (np.diff(positions) != 1).any():
                raise DeclinedError("position_ids has packed sequences")
        skipped = None
        if count > 1 and mask is not None and input_ids is not None:
            skipped = repeated_padding(mask, input_ids.numpy(force=True), positions)
        batch = Batch(size, count, mask, skipped, weights.device)

        self._steps_left = max(self._steps_left - 1, 0)
        if cache is None:
            room = Room(form, count)
            room.used = count
            rooms: Any = repeat(room)
        else:
            rooms = (extend(layer, form, count, self._steps_left) for layer in cache.layers)
        is_whole = skipped is None and np.array_equal(kept, batch.columns[:count])
        final = decode(
            weights,
            self._embed(batch, input_ids, inputs_embeds),
            batch,
            rooms,
            self._rotation(batch, positions),
            None if is_whole else batch.upload(batch.tokens_at(kept)),
        ).view(size, len(kept), -1)
        if weights.head is None:
            logits = weights.head_module(final.clone())
        else:
            logits = ferrule.linear(final, *weights.head)

        loss = None
        if labels is not None:
            loss = model.loss_function(logits, labels, vocab_size=config.vocab_size, **others)
        result = CausalLMOutputWithPast(loss=loss, logits=logits, **{CACHE: cache})
        as_dict = config.return_dict if return_dict is None else return_dict
        return result if as_dict else result.to_tuple()

    def _check_modes(self, others: dict[str, Any]) -> None:
        if torch.is_autocast_enabled(self.weights.device.type):
            raise DeclinedError("autocast is on")
        for name in _RECORDINGS:
            asked = others.pop(name, None)
            if getattr(self.weights.config, name) if asked is None else asked is not False:
                raise DeclinedError(f"{name} is set")
        for name, value in others.items():
            if value is not None and name not in _LOSS_ARGUMENTS:
                raise DeclinedError(f"{name} is set")

    def _shape_of(self, input_ids: Any, inputs_embeds: Any, position_ids: Any) -> tuple[int, int]:
        given, rank = (input_ids, 2) if inputs_embeds is None else (inputs_embeds, 3)
        is_one = input_ids is None or inputs_embeds is None
        if not is_one or not isinstance(given, Tensor) or given.ndim != rank or not given.numel():
            raise DeclinedError("the input is not one batch of tokens or embeddings")
        size, count = given.shape[:2]
        if position_ids is not None and (
            position_ids.shape not in ((1, count), (size, count)) or position_ids.is_floating_point()
        ):
            raise DeclinedError("position_ids is not an integer for each token")
        return size, count

    def _read_mask(self, given: Any, shape: tuple[int, int], kept: Array) -> Array | None:
        """Return which columns are visible, or None if all are."""
        if given is None:
            return None
        if not isinstance(given, Tensor) or given.shape != shape:
            raise DeclinedError("attention_mask is not [batch, cached and new tokens]")
        mask: Array = given.bool().numpy(force=True)
        if mask.all():
            return None
        # A window counts hidden columns too, and Ferrule's counts only the keys that it is given.
        if any(window < shape[1] for window in self._windows) and (mask[:, 1:] < mask[:, :-1]).any():
            raise DeclinedError("padding that is not on the left lies in a sliding window")
        if self.weights.config._attn_implementation != "sdpa" and not mask[:, kept].all():
            raise DeclinedError("only sdpa's logits for padding are Ferrule's")
        return mask

    def _embed(self, batch: Batch, input_ids: Tensor | None, embedded: Tensor | None) -> States:
        weights = self.weights
        if embedded is None:
            embedded = weights.embed(input_ids)
        expected = (batch.size, batch.count, weights.width), weights.dtype, weights.device
        if (embedded.shape, embedded.dtype, embedded.device) != expected:
            raise DeclinedError("the embeddings have a shape, type or device of their own")
        x = embedded.flatten(0, 1)
        if batch.skipped is not None:
            x = x[batch.upload(batch.rows * batch.count + batch.columns)]
        states = self._decoding_states
        if states is None or states.x.shape != x.shape:
            states = States(weights, x.new_empty(x.shape), x.new_empty(x.shape))
        self._decoding_states = states if batch.count == 1 else None
        states.x.copy_(x)
        states.residual.zero_()
        return states

    def _rotation(self, batch: Batch, positions: Array) -> tuple[Tensor, Tensor]:
        """The model's own module makes the angles, so every kind of scaling is its own."""
        in_f32 = torch.empty(0, dtype=torch.float32, device=batch.device)
        cos, sin = self.weights.rotary(in_f32, batch.upload(positions.reshape(1, -1)))
        half = cos.shape[2] // 2
        rows = batch.columns + (batch.rows * batch.count if len(positions) > 1 else 0)
        return batch.upload(rows), torch.cat([cos[0, :, :half], sin[0, :, :half]], 1)


def _kept_columns(logits_to_keep: Any, count: int) -> Array:
    if isinstance(logits_to_keep, int):
        kept = np.arange(count)[-logits_to_keep:]
    elif isinstance(logits_to_keep, Tensor) and logits_to_keep.ndim == 1 and not logits_to_keep.dtype == torch.bool:
        kept = np.arange(count)[logits_to_keep.numpy(force=True)]
    else:
        kept = np.arange(0)
    if not len(kept):
        raise DeclinedError("logits_to_keep is not a count or a list of columns")
    return kept
