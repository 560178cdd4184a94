"""The logits processors and the draw of transformers' `generate`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers

from ferrule._bench.contender import Contender
from ferrule._bench.peer_torch import as_tensor
from ferrule._specs.arena import Array
from ferrule._specs.sample import probabilities

VERSION = transformers.__version__


def sample(
    logits: Array, temperature: float = 1, top_k: int = 0, top_p: float = 1, **_: Any
) -> Iterator[Contender]:
    if temperature == 0:
        return
    steps: list[Any] = (
        [transformers.TemperatureLogitsWarper(temperature)] if temperature != 1 else []
    )
    steps += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    steps += [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []
    given = as_tensor(logits)

    def distribution() -> torch.Tensor:
        scores = given.float()
        for step in steps:
            scores = step(None, scores)
        return scores.softmax(-1)

    def agrees() -> bool:
        # Sorted, as it breaks ties another way.
        ours = np.sort(probabilities(logits[0], temperature, top_k, top_p))
        return bool(np.abs(np.sort(distribution()[0].numpy()) - ours).sum() < 0.1)

    yield Contender("transformers", lambda: torch.multinomial(distribution(), 1), agrees=agrees)
