"""A stand-in for a CUDA graph, over the host's tensors.

Like a real one, it runs nothing while it captures, and a replay repeats exactly the recorded
PyTorch and Ferrule calls, on the same memory and with the same numbers. No other Python runs.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ferrule._bench.peer_torch import as_tensor
from ferrule._specs.mirror import as_array
from ferrule._specs.spec import call_directly
from native_runner import blank_result
from tiny_llama import devices


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.replays, self.capturing = [], 0, False

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        def call():
            return function(*arguments, **options or {})

        if function.is_view:
            return call()
        if function._schema.is_mutable:
            return self.record(call, arguments[0])
        result = call()
        assert torch.is_tensor(result), f"{function} reads a value during the capture"
        return self.record(lambda: result.copy_(call()), unwritten(result))

    def record(self, call, result):
        self.calls.append(call)
        return result

    def replay(self):
        self.replays += 1
        for call in self.calls:
            call()


def unwritten(tensor):
    return tensor.fill_(torch.nan if tensor.is_floating_point() else -7)


def gpu_on_the_host(monkeypatch, execute=call_directly):
    """Return the example's GPU, an executor that hands `execute` NumPy views, and the graphs."""
    graphs = []

    @contextmanager
    def capture(graph):
        graphs.append(graph)
        graph.capturing = True
        with graph:
            yield
        graph.capturing = False

    def execute_or_record(spec, arguments):
        with _disable_current_modes():
            views = {k: as_array(v) if torch.is_tensor(v) else v for k, v in arguments.items()}
            result = arguments.get("out")
            if result is None and not spec.in_place:
                views["out"] = blank_result(spec.name, views)
                result = unwritten(as_tensor(views["out"]))
        if graphs and graphs[-1].capturing:
            return graphs[-1].record(lambda: execute(spec, views), result)
        execute(spec, views)
        return result

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    return devices.Gpu("cpu"), execute_or_record, graphs
