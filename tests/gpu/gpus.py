"""A real GPU and an emulated one behind one interface, so that a test can run on both.

The emulated GPU's memory is the host's. Its arrays only claim, through DLPack, to be on a GPU.
"""

import ctypes
import itertools
from contextlib import contextmanager
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import torch

KDL_CUDA = 2
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
current = SimpleNamespace(stream=0, in_use=[])


def relabel(dltensor, index):
    (ctypes.c_int32 * 2).from_address(dltensor + 8)[:] = KDL_CUDA, index


class Exchange(ctypes.Structure):
    Export = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
    FindStream = ctypes.PYFUNCTYPE(
        ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p)
    )
    _fields_ = (("unused", ctypes.c_void_p * 5), ("export", Export), ("find_stream", FindStream))


EXCHANGE_NAME = b"dlpack_exchange_api"
pytorchs = Exchange.from_address(
    capsule_pointer(torch.Tensor.__dlpack_c_exchange_api__, EXCHANGE_NAME)
)


def export(tensor, dltensor):
    status = pytorchs.export(tensor, dltensor)
    relabel(dltensor, tensor.gpu_index)
    current.in_use.append(tensor)
    return status


def find_stream(_type, _index, stream):
    stream[0] = current.stream
    return 0


exchange = Exchange(pytorchs.unused, Exchange.Export(export), Exchange.FindStream(find_stream))


class TensorOnGpu0(torch.Tensor):
    gpu_index = 0
    __dlpack_c_exchange_api__ = new_capsule(ctypes.addressof(exchange), EXCHANGE_NAME, None)

    def new_empty(self, *arguments, **options):
        # The host's allocator, unlike a GPU's, does not wait for queued work.
        current.in_use.append(super().new_empty(*arguments, **options))
        return current.in_use[-1]


class TensorOnGpu1(TensorOnGpu0):
    gpu_index = 1


class ArrayOnGpu:
    """Like CuPy's: it names its stream, and its module has `empty`."""

    streams_asked_for: ClassVar = []
    read_only = False

    def __init__(self, host):
        self.host, self.shape, self.dtype = host, host.shape, host.dtype
        current.in_use.append(host)

    @property
    def __cuda_array_interface__(self):
        return {"stream": current.stream or 1, "data": (0, self.read_only)}

    def __dlpack_device__(self):
        return KDL_CUDA, 0

    def __dlpack__(self, stream):
        self.streams_asked_for.append(stream)
        capsule = self.host.__dlpack__()
        relabel(capsule_pointer(capsule, b"dltensor"), 0)
        return capsule


def empty(shape, dtype):
    return ArrayOnGpu(np.full(shape, -7, dtype))


class EmulatedGpu:
    count = 2
    _streams = itertools.count(16, 16)

    def __init__(self, module):
        self.module = ctypes.CDLL(module)

    def put(self, tensor, index=0):
        return tensor.clone().as_subclass((TensorOnGpu0, TensorOnGpu1)[index])

    def adopt(self, tensor):
        return tensor.as_subclass(TensorOnGpu0)

    def empty(self, size, dtype):
        return self.adopt(torch.empty(size, dtype=dtype))

    def get(self, tensor):
        self.wait()
        return tensor.as_subclass(torch.Tensor).clone()

    def wait(self):
        self.module.ferrule_emulator_finish()

    def current_device(self):
        return self.module.ferrule_emulator_current_device()

    @contextmanager
    def capture(self):
        current.stream = next(self._streams)
        stream = ctypes.c_void_p(current.stream)
        self.module.ferrule_emulator_capture(0, stream)
        try:
            yield lambda: self.module.ferrule_emulator_replay(0, stream)
        finally:
            current.stream = 0


class RealGpu:
    def __init__(self):
        self.count = torch.cuda.device_count()

    def put(self, tensor, index=0):
        return tensor.to(f"cuda:{index}")

    def empty(self, size, dtype):
        return torch.empty(size, dtype=dtype, device="cuda")

    def get(self, tensor):
        return tensor.cpu()

    def wait(self):
        for index in range(self.count):
            torch.cuda.synchronize(index)

    def current_device(self):
        return torch.cuda.current_device()

    @contextmanager
    def capture(self):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            yield graph.replay
