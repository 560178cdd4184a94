"""A causal language model's `forward`: its arguments, and its result."""

from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from ferrule.transformers._batch import Array, Batch, repeated_padding
from ferrule.transformers._cache import length_of
from ferrule.transformers._runner import Runner
from ferrule.transformers._weights import DeclinedError, Weights

# Older versions of transformers call it `past_key_values`.
CACHE = (
    "cache" if "cache" in [f.name for f in fields(CausalLMOutputWithPast)] else "past_key_values"
)
# The loss takes the first three. `generate` passes on the tokenizer of its stop strings.
_NOT_FOR_THE_DECODER = ("num_items_in_batch", "shift_labels", "ignore_index", "tokenizer")
_RECORDINGS = ("output_attentions", "output_hidden_states")


def forward(
    model: Any,
    runner: Runner,
    /,
    input_ids: Tensor | None = None,
    attention_mask: Any = None,
    position_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    labels: Tensor | None = None,
    use_cache: bool | None = None,
    logits_to_keep: Any = 0,
    cache_position: Tensor | None = None,
    return_dict: bool | None = None,
    **others: Any,
) -> Any:
    weights, config = runner.weights, runner.weights.config
    cache = others.pop(CACHE, None)
    if cache is None:
        cache = others.pop("past_key_values", None)
    if cache is None and (config.use_cache if use_cache is None else use_cache):
        cache = DynamicCache(config=config)
    check_modes(weights, others)
    size, count = _shape_of(input_ids, inputs_embeds)
    past = 0 if cache is None else length_of(cache, weights.layers, runner.form(size))
    if cache_position is not None and cache_position.tolist() != [*range(past, past + count)]:
        raise DeclinedError("cache_position does not follow the cache")
    kept = _kept_columns(logits_to_keep, count)
    mask = read_mask(attention_mask, weights, (size, past + count))
    if (
        mask is not None
        and config._attn_implementation != "sdpa"
        and not mask[:, past + kept].all()
    ):
        raise DeclinedError(f"{config._attn_implementation} has its own logits for padding")
    positions = np.arange(past, past + count)[None]
    if position_ids is not None:
        positions = read_positions(position_ids, (size, count))
        if attention_mask is None and (np.diff(positions) != 1).any():
            raise DeclinedError("position_ids has packed sequences")
    skipped = None
    if count > 1 and mask is not None and input_ids is not None:
        skipped = repeated_padding(mask, input_ids.numpy(force=True), positions)

    batch = Batch(size, count, mask, skipped, weights.device)
    angle_rows = batch.columns + (batch.rows * count if len(positions) > 1 else 0)
    is_whole = skipped is None and np.array_equal(kept, np.arange(count))
    logits = runner.logits(
        batch,
        weights.embed(input_ids) if inputs_embeds is None else inputs_embeds,
        (batch.upload(angle_rows), runner.cos_sin(positions)),
        cache,
        None if is_whole else batch.upload(batch.tokens_at(kept)),
    )

    outputs = {"logits": logits, CACHE: cache}
    if labels is not None:
        outputs["loss"] = model.loss_function(
            logits=logits, labels=labels, vocab_size=config.vocab_size, **others
        )
    result = CausalLMOutputWithPast(**outputs)
    return (
        result
        if (config.return_dict if return_dict is None else return_dict)
        else result.to_tuple()
    )


def check_modes(weights: Weights, options: dict[str, Any]) -> None:
    if torch.is_autocast_enabled(weights.device.type):
        raise DeclinedError("autocast is on")
    for name, value in (
        {name: getattr(weights.config, name) for name in _RECORDINGS} | options
    ).items():
        is_off = value is None or (value is False and name in _RECORDINGS)
        if not is_off and name not in _NOT_FOR_THE_DECODER:
            raise DeclinedError(f"{name} is set")


def read_mask(given: Any, weights: Weights, shape: tuple[int, int], later: int = 0) -> Array | None:
    """Return which columns are visible, or None if all are. `later` visible ones may follow."""
    if given is None:
        return None
    if not isinstance(given, Tensor) or given.shape != shape:
        raise DeclinedError("attention_mask is not [batch, cached and new tokens]")
    mask: Array = given.bool().numpy(force=True)
    if mask.all():
        return None
    # transformers' window counts hidden columns too, and Ferrule's only the keys that it is given.
    slides = any(layer.window and layer.window < shape[1] + later for layer in weights.layers)
    if slides and (mask[:, 1:] < mask[:, :-1]).any():
        raise DeclinedError("a sliding window passes over padding that is not on the left")
    return mask


def read_positions(given: Tensor, shape: tuple[int, int]) -> Array:
    if given.shape not in (shape, (1, shape[1])) or given.is_floating_point():
        raise DeclinedError("position_ids is not an integer for each token")
    return given.numpy(force=True)


def _shape_of(input_ids: Any, inputs_embeds: Any) -> tuple[int, int]:
    given, rank = (input_ids, 2) if inputs_embeds is None else (inputs_embeds, 3)
    is_one = input_ids is None or inputs_embeds is None
    if not is_one or not isinstance(given, Tensor) or given.ndim != rank or not given.numel():
        raise DeclinedError("the input is not one batch of tokens or embeddings")
    return given.shape[0], given.shape[1]


def _kept_columns(given: Any, count: int) -> Array:
    if isinstance(given, int):
        kept = np.arange(count)[-given:]
    elif isinstance(given, Tensor) and given.ndim == 1:
        kept = np.arange(count)[given.numpy(force=True)]
    else:
        kept = np.arange(0)
    if not len(kept):
        raise DeclinedError("logits_to_keep is not a count or a list of columns")
    return kept
