"""A stand-in for the parts of torch_npu that Ferrule meets, over the test double.

Its tensors are the host's, and only claim to be on an NPU. Like torch_npu, it holds some operators
back until the stream is asked for. Importing it changes PyTorch for the rest of the process.
"""

import contextlib
import ctypes
import os
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

from ferrule._bench.peer_torch import plain_rotary_embedding
from gpu.gpus import EXCHANGE_NAME, Exchange, new_capsule, pytorchs

__version__ = "0"
KDL_EXT_DEV = 12
double = ctypes.CDLL(os.environ["ACL_DOUBLE"])
double.aclrtSetDevice(0)
state = SimpleNamespace(stream=0, held=[], in_use=[])


def launch_held():
    """They join the stream behind what is already there."""
    while state.held:
        double.aclrtSynchronizeDevice()
        with torch._C.DisableTorchFunction():
            state.held.pop(0)()


def export(tensor, dltensor):
    status = pytorchs.export(tensor, dltensor)
    (ctypes.c_int32 * 2).from_address(dltensor + 8)[:] = KDL_EXT_DEV, 0
    adopt(tensor)
    return status


def adopt(tensor):
    storage = tensor.untyped_storage()
    double.acl_double_adopt(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()))
    state.in_use.append(storage)


exchange = Exchange(pytorchs.unused, Exchange.Export(export), Exchange.FindStream())


class NpuTensor(torch.Tensor):
    __dlpack_c_exchange_api__ = new_capsule(ctypes.addressof(exchange), EXCHANGE_NAME, None)
    npu_format = 2
    device = property(lambda _: torch.device("npu:0"))

    def new_empty(self, *shape, **options):
        fresh = super().new_empty(*shape, **options)
        adopt(fresh)
        state.held.append(lambda: fresh.fill_(1))  # As under torch.use_deterministic_algorithms.
        return fresh

    def cpu(self):
        return self.clone().as_subclass(torch.Tensor)


# These read no element, so they leave the queue and the stream alone.
_DESCRIPTIVE = {
    "__get__",
    "device",
    "is_neg",
    "data_ptr",
    "untyped_storage",
    "empty_like",
    "new_empty",
}


class Device(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = dict(options or {}), function.__name__
        if name == "random_":
            state.held.append(lambda: function(*arguments, **options))
            return arguments[0]
        if name not in _DESCRIPTIVE:
            launch_held()
            double.aclrtSynchronizeDevice()
        on_npu = str(options.get("device")).startswith("npu")
        result = function(*arguments, **options | ({"device": "cpu"} if on_npu else {}))
        return result.as_subclass(NpuTensor) if on_npu else result


class Stream:
    @property
    def npu_stream(self):
        launch_held()
        return state.stream


def get_npu_format(tensor):
    return tensor.npu_format


def npu_rms_norm(x, gamma, epsilon=1e-6):
    return torch.nn.functional.rms_norm(x, gamma.shape, gamma, epsilon), None


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def npu_swiglu(x, dim=-1):
    gate, up = x.chunk(2, dim)
    return torch.nn.functional.silu(gate) * up


def npu_fused_infer_attention_score(query, key, value, *, block_table, scale, **settings):
    assert (settings["input_layout"], settings["block_size"]) == ("BNSD", key.shape[1])
    (length,) = set(settings["actual_seq_lengths_kv"])
    heads = (settings["num_key_value_heads"], -1)
    k, v = (
        cache[block_table].flatten(1, 2)[:, :length].unflatten(2, heads).transpose(1, 2)
        for cache in (key, value)
    )
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(query, k, v, scale=scale, enable_gqa=True), None


def npu_mrope(positions, query, key, cos_sin_cache, head_size, *, rotary_mode="half"):
    assert query.ndim == key.ndim == 2
    assert cos_sin_cache.dtype == query.dtype
    turned = query.clone(), key.clone()
    heads = (rows.unflatten(1, (-1, head_size)) for rows in turned)
    is_neox = {"half": True, "interleave": False}[rotary_mode]
    plain_rotary_embedding(positions, *heads, head_size, cos_sin_cache, is_neox)
    return turned


def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slots, *, cache_mode="PA_NZ"):
    assert cache_mode == "Norm"
    key_cache.flatten(0, 1)[slots] = key
    value_cache.flatten(0, 1)[slots] = value


def nothing(*_, **__):
    pass


npu = SimpleNamespace(
    is_available=lambda: True,
    current_device=lambda: 0,
    device_count=lambda: 1,
    set_device=nothing,
    manual_seed_all=nothing,
    _is_in_bad_fork=lambda: False,
    current_stream=lambda _: Stream(),
    get_device_name=lambda: "a stand-in",
    get_device_properties=lambda _: SimpleNamespace(L2_cache_size=1),
    # A capture runs its calls, and every replay takes a millisecond.
    graph=contextlib.nullcontext,
    NPUGraph=lambda: SimpleNamespace(replay=nothing),
    Event=lambda **_: SimpleNamespace(
        record=nothing, synchronize=nothing, elapsed_time=lambda _: 1
    ),
)
torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu", npu)
Device().__enter__()
