"""oneDNN 3 through its C API, if the dynamic loader finds it. Primitives are made in advance."""

import ctypes
from collections.abc import Iterator
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from typing import Any

import ferrule
from ferrule._bench.contender import Contender
from ferrule._specs.arena import Array

_DATA_TYPES = {"float16": 1, "bfloat16": 2, "float32": 3}
_CPU, _IN_ORDER, _INFERENCE, _ACCURATE, _LOGARITHM = 1, 1, 96, 0x30000, 0x30001
_SOURCE, _DESTINATION = 1, 17
_UNIMPLEMENTED = 3

_dnnl = ctypes.CDLL("libdnnl.so.3")
_dnnl.dnnl_version.restype = ctypes.POINTER(c_int)
VERSION = ".".join(map(str, _dnnl.dnnl_version()[:3]))
if not hasattr(_dnnl, "omp_set_num_threads"):
    raise OSError("only its OpenMP build can be held to the same number of threads")
_dnnl.omp_set_num_threads(ferrule.num_threads())


class _Argument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


def _create(what: str, *arguments: Any) -> c_void_p:
    handle = c_void_p()
    status = getattr(_dnnl, f"dnnl_{what}")(byref(handle), *arguments)
    if status != 0:
        error = NotImplementedError if status == _UNIMPLEMENTED else RuntimeError
        raise error(f"dnnl_{what} returned {status}")
    return handle


_engine = _create("engine_create", _CPU, c_size_t(0))
_stream = _create("stream_create", _engine, _IN_ORDER)


def _describe(array: Array) -> c_void_p:
    dims = c_int64 * 12
    strides = dims(*(stride // array.itemsize for stride in array.strides))
    data_type = _DATA_TYPES[array.dtype.name]
    return _create(
        "memory_desc_create_with_strides", array.ndim, dims(*array.shape), data_type, strides
    )


def softmax(x: Array, out: Array, dim: int = -1, kind: int = _ACCURATE) -> Iterator[Contender]:
    if x.dtype.name not in _DATA_TYPES:
        return
    try:
        layouts = _describe(x), _describe(out)
        settings = (_engine, _INFERENCE, kind, *layouts, dim % x.ndim, None)
        plan = _create("softmax_forward_primitive_desc_create", *settings)
    except NotImplementedError:  # It has 16-bit kernels for some processors only.
        return
    arguments = (_Argument * 2)(
        *(
            _Argument(role, _create("memory_create", layout, _engine, c_void_p(array.ctypes.data)))
            for role, layout, array in zip((_SOURCE, _DESTINATION), layouts, (x, out), strict=True)
        )
    )
    primitive = _create("primitive_create", plan)
    yield Contender(
        "onednn", partial(_dnnl.dnnl_primitive_execute, primitive, _stream, 2, arguments)
    )


log_softmax = partial(softmax, kind=_LOGARITHM)
