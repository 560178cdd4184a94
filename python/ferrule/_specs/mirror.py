"""Cases as PyTorch tensors on any device, in the same layouts and among the same sentinels."""

from functools import partial

import numpy as np
import torch

import ferrule
from ferrule._specs import ascend
from ferrule._specs.arena import Array
from ferrule._specs.spec import Arguments, Executor, LayoutError, Results, Spec

_ALIGNMENT = 64


class Mirror:
    """A copy of the buffers under a call's arrays. `arguments` are the views of that copy."""

    def __init__(self, arguments: Arguments, device: torch.device) -> None:
        if device.type == "npu" and (reason := ascend.lacks(arguments)):
            raise LayoutError(f"Ascend has no {reason}")
        self._device = device
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # Host, then device.
        self.arguments = dict(arguments)
        for name, value in arguments.items():
            if isinstance(value, np.ndarray) and device.type == "npu" and name in ascend.ON_HOST:
                self.arguments[name] = torch.from_numpy(value)
            elif isinstance(value, np.ndarray):
                self.arguments[name] = self._view(value)
            elif isinstance(value, np.dtype):
                self.arguments[name] = getattr(torch, value.name)
        self.upload()

    def upload(self) -> None:
        for host, copy in self._copies.values():
            copy.copy_(host)

    def download(self) -> None:
        for host, copy in self._copies.values():
            host.copy_(copy)

    def _view(self, array: Array) -> torch.Tensor:
        if any(stride < 0 for stride in array.strides):
            raise LayoutError("PyTorch has no negative strides")
        buffer = array
        while isinstance(buffer.base, np.ndarray):
            buffer = buffer.base
        start = buffer.ctypes.data
        skew = start % _ALIGNMENT
        if start not in self._copies:
            whole = torch.empty(skew + buffer.nbytes, dtype=torch.uint8, device=self._device)
            self._copies[start] = (torch.from_numpy(buffer), whole[skew:])
        view = torch.empty(0, dtype=getattr(torch, array.dtype.name), device=self._device)
        return view.set_(
            self._copies[start][1].untyped_storage(),
            (array.ctypes.data - start + skew) // array.itemsize,
            array.shape,
            [stride // array.itemsize for stride in array.strides],
        )


def as_array(tensor: torch.Tensor) -> Array:
    same_size = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return same_size.cpu().numpy().view(str(tensor.dtype).removeprefix("torch."))


def as_arrays(result: torch.Tensor | tuple[torch.Tensor, ...] | None) -> Results:
    if isinstance(result, tuple):
        return tuple(map(as_array, result))
    return None if result is None else as_array(result)


def _call(device: torch.device, spec: Spec, arguments: Arguments) -> Results:
    mirror = Mirror(arguments, device)
    result = spec.function(**mirror.arguments)
    ferrule.synchronize()
    mirror.download()
    return as_arrays(result)


def executor_on(device: torch.device) -> Executor:
    return partial(_call, device)
