"""Ferrule's own separate calls, beside the operator that fuses them."""

from collections.abc import Iterator
from typing import Any

import torch

import ferrule
from ferrule._bench.contender import Contender

VERSION = ferrule.__version__


def rope_and_cache(
    positions: torch.Tensor,
    query: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
    **write: Any,
) -> Iterator[Contender]:
    def in_turn() -> None:
        head_size = query.shape[-1]
        ferrule.rotary_embedding(positions, query, write["key"], head_size, cos_sin_cache, is_neox)
        ferrule.reshape_and_cache_flash(**write)

    yield Contender("two calls", in_turn)
