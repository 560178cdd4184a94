"""PyTorch's attention, held to one of its fused kernels."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ferrule._bench import peer_torch
from ferrule._bench.contender import Contender

VERSION = peer_torch.VERSION
_KERNELS = {"SDPA flash": SDPBackend.FLASH_ATTENTION, "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION}


def paged_attention(**arguments: Any) -> Iterator[Contender]:
    def run(kernel: SDPBackend, attend: Callable[[], torch.Tensor]) -> torch.Tensor:
        with sdpa_kernel(kernel):
            return attend()

    for attend in peer_torch.sdpa_calls(**arguments):
        for name, kernel in _KERNELS.items():
            yield Contender(name, partial(run, kernel, attend))
