"""ONNX Runtime, with inputs and outputs bound in advance. It takes dense f32 and f16 only."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import NodeProto, helper

import ferrule
from ferrule._bench.contender import Contender
from ferrule._specs.arena import Array

VERSION = onnxruntime.__version__
_NAME = "onnxruntime"


def _takes(*arrays: Array) -> bool:
    return all(a.flags.c_contiguous and a.dtype in (np.float32, np.float16) for a in arrays)


def _bind(
    nodes: list[NodeProto], inputs: dict[str, Array], outputs: dict[str, Array]
) -> Callable[[], object]:
    declared = [
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in arrays.items()
        ]
        for arrays in (inputs, outputs)
    ]
    graph = helper.make_graph(nodes, "case", declared[0], declared[1])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = ferrule.num_threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    binding = session.io_binding()
    for bind, arrays in [
        (binding.bind_ortvalue_input, inputs),
        (binding.bind_ortvalue_output, outputs),
    ]:
        for name, array in arrays.items():
            bind(name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
    run = partial(session.run_with_iobinding, binding)
    vars(run)["arrays"] = (inputs, outputs)  # The binding does not keep them alive.
    return run


def _one_node(kind: str, inputs: list[Array], out: Array, **attributes: Any) -> Iterator[Contender]:
    if _takes(*inputs, out):
        named = {f"input_{index}": array for index, array in enumerate(inputs)}
        node = helper.make_node(kind, list(named), ["out"], **attributes)
        yield Contender(_NAME, _bind([node], named, {"out": out}))


def softmax(x: Array, out: Array, dim: int = -1) -> Iterator[Contender]:
    return _one_node("Softmax", [x], out, axis=dim)


def log_softmax(x: Array, out: Array, dim: int = -1) -> Iterator[Contender]:
    return _one_node("LogSoftmax", [x], out, axis=dim)


def rms_norm(x: Array, weight: Array, eps: float, out: Array) -> Iterator[Contender]:
    return _one_node("RMSNormalization", [x, weight], out, epsilon=eps)


def layer_norm(x: Array, weight: Array, bias: Array, eps: float, out: Array) -> Iterator[Contender]:
    return _one_node("LayerNormalization", [x, weight, bias], out, epsilon=eps)


def gelu(x: Array, out: Array, approximate: str = "none") -> Iterator[Contender]:
    return _one_node("Gelu", [x], out, approximate=approximate)


def rotary_embedding(
    positions: Array, query: Array, key: Array, head_size: int, cos_sin_cache: Array, is_neox: bool
) -> Iterator[Contender]:
    if not _takes(query, key, cos_sin_cache):
        return
    cos, sin = map(np.ascontiguousarray, np.split(cos_sin_cache, 2, -1))
    inputs = {"cos": cos, "sin": sin, "positions": positions.reshape(1, -1)}
    nodes, outputs = [], {}
    for name, heads in [("query", query), ("key", key)]:
        inputs[name] = heads.reshape(1, positions.size, -1)
        outputs[f"new_{name}"] = np.zeros_like(inputs[name])
        nodes.append(
            helper.make_node(
                "RotaryEmbedding",
                [name, "cos", "sin", "positions"],
                [f"new_{name}"],
                interleaved=int(not is_neox),
                num_heads=heads.shape[-2],
                rotary_embedding_dim=cos_sin_cache.shape[1],
            )
        )
    run = _bind(nodes, inputs, outputs)

    def run_and_copy_back() -> None:
        run()
        for name in ("query", "key"):
            inputs[name][...] = outputs[f"new_{name}"]

    yield Contender(_NAME, run, run_and_copy_back)
