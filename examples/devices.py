"""All that differs between devices: who holds the memory, and how a step runs."""

import importlib
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ferrule

Array = NDArray[Any]
Tensor = Any  # A NumPy array or a PyTorch tensor.
Inputs = dict[str, Array]
Replay = Callable[[Inputs], Tensor]


class Device:
    """The CPU, on NumPy alone."""

    heads_first = True  # Whether a page of the cache is fastest as HND, and not NHD.

    def put(self, array: Array) -> Tensor:
        return array

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        return np.empty(shape, dtype)

    def run(self, step: Callable[..., Tensor], inputs: Inputs) -> Tensor:
        return step(**{name: self.put(array) for name, array in inputs.items()})

    def capture(self, step: Callable[..., Tensor], padding: Inputs) -> Replay | None:
        """Record a step as a graph, if there are graphs. It takes at most `padding`'s rows."""
        return None


class TorchDevice(Device):
    def __init__(self, name: str) -> None:
        self.name, self.torch = name, importlib.import_module("torch")

    def put(self, array: Array) -> Tensor:
        bits = self.torch.from_numpy(array.view(f"i{array.itemsize}"))  # It takes no bfloat16.
        return self.empty(array.shape, array.dtype).copy_(bits.view(self._type(array.dtype)))

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        return self.torch.empty(shape, dtype=self._type(dtype), device=self.name)

    def _type(self, dtype: np.dtype[Any]) -> Any:
        return getattr(self.torch, dtype.name)


class Npu(TorchDevice):
    heads_first = False

    def run(self, step: Callable[..., Tensor], inputs: Inputs) -> Tensor:
        """Ascend's attention reads its lengths on the host."""
        places = {"lengths": self.torch.from_numpy, "starts": self.torch.from_numpy}
        return step(**{name: places.get(name, self.put)(array) for name, array in inputs.items()})


class Gpu(TorchDevice):
    def capture(self, step: Callable[..., Tensor], padding: Inputs) -> Replay:
        # A graph holds addresses, so every replay's inputs are copied into the same buffers.
        buffers = {name: self.put(rows) for name, rows in padding.items()}
        step(**buffers)  # Libraries start up outside the capture. Padding writes to no cache.
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            result = step(**buffers)

        def replay(inputs: Inputs) -> Tensor:
            for name, rows in inputs.items():
                padded = np.concatenate([rows, padding[name][len(rows) :]])
                buffers[name].copy_(self.torch.from_numpy(padded))
            graph.replay()
            return result[: len(inputs["tokens"])]

        return replay


def find_device(name: str) -> Device:
    if name == "cpu":
        return Device()
    if not (parts := re.fullmatch(r"(cuda|npu)(?::(\d+))?", name)):
        raise ArgumentTypeError(f"'{name}' is not cpu, cuda, cuda:N, npu or npu:N")
    kind, index = parts[1], int(parts[2] or 0)
    try:
        import torch

        if kind == "npu":
            importlib.import_module("torch_npu")
        devices = torch.get_device_module(kind)
        if index >= (count := devices.device_count()):
            raise ArgumentTypeError(f"no {name}: PyTorch {torch.__version__} finds {count} devices")
        devices.set_device(index)
        ferrule.softmax(torch.zeros(1, device=name))  # Fails if Ferrule was built without it.
    except ImportError as error:
        raise ArgumentTypeError(f"{name} needs its vendor's PyTorch: {error}") from error
    except RuntimeError as error:
        raise ArgumentTypeError(f"cannot use {name}: {error}") from error
    return (Npu if kind == "npu" else Gpu)(name)
