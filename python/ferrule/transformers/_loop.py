"""The loop of greedy search and sampling.

transformers' own makes about fifty small PyTorch calls a step, on caches that the weights have just
emptied. This one has the same processors, criteria and random draws, and little else.
"""

from collections.abc import Iterator
from contextlib import suppress
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache
from transformers.generation.stopping_criteria import EosTokenCriteria, MaxLengthCriteria
from transformers.generation.utils import GenerateDecoderOnlyOutput

import ferrule
from ferrule.transformers._batch import Batch
from ferrule.transformers._cache import length_of
from ferrule.transformers._decoder import Rotation
from ferrule.transformers._forward import CACHE, check_modes, read_mask, read_positions
from ferrule.transformers._runner import Runner
from ferrule.transformers._weights import DeclinedError

_INPUTS = {CACHE, "attention_mask", "position_ids", "use_cache", "logits_to_keep", "tokenizer"}
_BYPASSED = {
    "forward",
    "_compiled_call_impl",
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
}


def suits(model: Any, config: Any, inputs: dict[str, Any]) -> bool:
    """Whether transformers' loop would do nothing that this one does not."""
    mask = inputs.get("attention_mask")
    return bool(
        all(name in _INPUTS or value is None or value is False for name, value in inputs.items())
        and inputs["use_cache"]
        and type(inputs.get(CACHE)) in (DynamicCache, NoneType)
        and not (config.is_assistant or config.prefill_chunk_size)
        and not (config.output_attentions or config.output_hidden_states)
        and not (model.training and model.model.gradient_checkpointing)
        and _BYPASSED.isdisjoint(vars(model))
        and not (model._forward_hooks or model._forward_pre_hooks)
        and (mask is None or mask[:, -1].all())
    )


def sample(
    model: Any,
    runner: Runner,
    tokens: Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    inputs: dict[str, Any],
) -> Any:
    prompted = model._prefill(tokens, config, inputs)
    logits, inputs[CACHE] = prompted.logits, prompted[CACHE]
    steps = None
    ending = _Ending(criteria, config, len(tokens))
    all_scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    is_bare = not (processors or config.do_sample) and all_scores is None and all_logits is None
    while True:
        if is_bare:
            chosen = _largest(logits[:, -1]).to(tokens.device)
        else:
            logits = logits[:, -1].to(tokens.device, torch.float32)
            scores = processors(tokens, logits)
            all_scores = None if all_scores is None else (*all_scores, scores)
            all_logits = None if all_logits is None else (*all_logits, logits)
            chosen = (
                scores.softmax(-1).multinomial(1)[:, 0] if config.do_sample else _largest(scores)
            )
        chosen = ending.pad(chosen)
        column = chosen[:, None]
        tokens = torch.cat([tokens, column], 1)
        if streamer is not None:
            streamer.put(chosen.cpu())
        if ending.is_reached(tokens, chosen.tolist(), all_scores):
            break
        steps = steps or _Steps(model, runner, len(tokens), inputs, config.max_length)
        logits = steps.take(column)
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return tokens
    outputs = {
        "sequences": tokens,
        "scores": all_scores,
        "logits": all_logits,
        CACHE: inputs[CACHE],
    }
    return GenerateDecoderOnlyOutput(**outputs)


def _largest(scores: Tensor) -> Tensor:
    if scores.is_cpu:  # Where argmax is slow.
        with suppress(IndexError, TypeError):  # It has an answer for NaN and f64 too.
            return ferrule.sample(scores, 0)
    return scores.argmax(-1)


class _Ending:
    """Asks the stopping criteria only when one of them may hold."""

    def __init__(self, criteria: Any, config: Any, size: int) -> None:
        self._criteria = criteria
        self._pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self._pad_token = config._pad_token_tensor
        self._running = list(range(size))
        self._ended: Tensor | None = None
        self._stop_tokens = set()
        lengths = [config.max_length]
        for criterion in criteria:
            if type(criterion) is EosTokenCriteria:
                self._stop_tokens.update(criterion.eos_token_id.flatten().tolist())
            elif type(criterion) is MaxLengthCriteria:
                lengths += [criterion.max_length, criterion.max_position_embeddings]
            else:
                lengths.append(0)
        self._first_doubtful_length = min(length for length in lengths if length is not None)

    def pad(self, chosen: Tensor) -> Tensor:
        if self._ended is None or not self._pads:
            return chosen
        return torch.where(self._ended, self._pad_token.to(chosen.device), chosen)

    def is_reached(self, tokens: Tensor, last: list[int], scores: Any) -> bool:
        has_stop_token = any(last[row] in self._stop_tokens for row in self._running)
        if has_stop_token or tokens.shape[1] >= self._first_doubtful_length:
            ended = self._criteria(tokens, scores).bool()
            self._ended = ended if self._ended is None else self._ended | ended
            self._running = [row for row, done in enumerate(self._ended.tolist()) if not done]
        return not self._running


class _Steps:
    """Feeds one token a row after the prompt, whose arguments are read only once."""

    def __init__(
        self, model: Any, runner: Runner, size: int, inputs: dict[str, Any], most: int
    ) -> None:
        self._model, self._runner, self._cache = model, runner, inputs[CACHE]
        self._given_mask, given_positions = inputs.get("attention_mask"), inputs.get("position_ids")
        self._past = self._cache.get_seq_length()
        self._taken = 0
        if given_positions is not None:
            self._positions = given_positions[:, -1:] + 1
        elif self._given_mask is not None:
            self._positions = self._given_mask.long().sum(1, keepdim=True)
        else:
            self._positions = torch.tensor([[self._past]])
        self._rotations: Iterator[Rotation] | None = None
        with suppress(DeclinedError):
            check_modes(runner.weights, {})
            length_of(self._cache, runner.weights.layers, runner.form(size))
            self._mask = read_mask(self._given_mask, runner.weights, (size, self._past), most)
            positions = read_positions(self._positions, (size, 1))
            self._rotations = runner.rotations_from(np.broadcast_to(positions[:, 0], size))

    def take(self, column: Tensor) -> Tensor:
        self._taken += 1
        weights, size = self._runner.weights, len(column)
        column = column.to(weights.device)
        if self._rotations is not None and not weights.have_hooks_changed():
            if self._mask is not None:
                self._mask = np.hstack([self._mask, np.ones((size, 1), bool)])
            batch = Batch(size, 1, self._mask, None, weights.device)
            with suppress(DeclinedError):
                rotation = next(self._rotations)
                return self._runner.logits(
                    batch, weights.embed(column), rotation, self._cache, None
                )
        self._rotations = None
        return self._call_model(column)

    def _call_model(self, column: Tensor) -> Tensor:
        mask, device = self._given_mask, column.device
        if mask is not None:
            mask = torch.nn.functional.pad(mask, (0, self._taken), value=1).to(device)
        positions = (self._positions + self._taken - 1).to(device)
        options = {CACHE: self._cache, "use_cache": True, "return_dict": True}
        logits: Tensor = self._model(column, mask, positions, **options).logits
        return logits
