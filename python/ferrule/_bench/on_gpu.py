"""Measures a case on a GPU or NPU: by graph replay, over enough copies to outgrow the L2."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from types import ModuleType

import torch
from tqdm import tqdm

from ferrule._bench import report
from ferrule._bench.contender import Contender, as_users_call
from ferrule._bench.targets import h100_targets
from ferrule._specs.accuracy import MismatchError
from ferrule._specs.arena import QuickArena
from ferrule._specs.mirror import Mirror, as_array
from ferrule._specs.sample import could_draw
from ferrule._specs.spec import Arguments, Case, Spec

Run = Callable[[], object]

_ROUNDS = 5
_CALLS_IN_A_GRAPH = 16  # Also the most copies, so data far smaller than the L2 stays there.
# Causal softmax skips a quarter of its bytes. Nothing that is timed rightly gains more.
_MOST_OVER_COPY = 1.5
_MULTIPLY_ADDS_A_BYTE = 100  # Past this, arithmetic is the limit and a copy says nothing.


def measure(
    device: torch.device, spec: Spec, case: Case, peers: dict[str, ModuleType]
) -> report.Result:
    _, arguments = case.build(QuickArena)
    traffic = spec.bytes_moved(**arguments)
    cache = l2_bytes(device)
    count = min(math.ceil(4 * cache / traffic), _CALLS_IN_A_GRAPH)
    mirrors = [Mirror(arguments, device) for _ in range(count)]

    ours = [as_users_call(spec, mirror.arguments) for mirror in mirrors]
    graphs = [
        ("ferrule", capture(device, ours)),
        ("copy", capture(device, _copies(traffic, count, device))),
    ]
    our_outputs = _outputs(ours[0], mirrors[0])

    @contextmanager
    def or_left_out(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if name == "torch":  # It is what checks Ferrule's result.
                raise
            tqdm.write(f"Leaving out {name} for {spec.name} {case.name}: {error}", sys.stderr)

    def enter(ways: Sequence[Contender]) -> None:
        first = ways[0]
        if not _agree(our_outputs, _outputs(first.store or first.run, mirrors[0]), arguments):
            raise MismatchError(f"Ferrule and {first.name} differ on {spec.name} {case.name}")
        graphs.append((first.name, capture(device, [way.run for way in ways])))

    for name, peer in peers.items():
        with or_left_out(name):
            for ways in _contenders(peer, spec, mirrors):
                with or_left_out(ways[0].name):  # Its other ways may still work.
                    enter(ways)

    best: dict[str, float] = {}
    for _ in range(_ROUNDS):
        for name, replay in graphs:
            best[name] = min(replay(), best.get(name, math.inf))
    copy = best.pop("copy")
    if traffic * count > 2 * cache and min(best.values()) * _MOST_OVER_COPY < copy:
        raise RuntimeError(f"{spec.name} {case.name}: {best} beats a copy's {copy} s, so is wrong")
    work = spec.multiply_adds(**arguments) if spec.multiply_adds else 0
    return report.Result(
        spec.name,
        case.name,
        {"torch": best.pop("ferrule")},
        best,
        copy if work < _MULTIPLY_ADDS_A_BYTE * traffic else None,
        {} if device.type == "npu" else h100_targets(spec, arguments),
    )


def l2_bytes(device: torch.device) -> int:
    return int(torch.get_device_module(device).get_device_properties(device).L2_cache_size)


def capture(device: torch.device, runs: Sequence[Run]) -> Callable[[], float]:
    """Return a function that replays the runs in turn, and gives the seconds of one."""
    calls = math.ceil(_CALLS_IN_A_GRAPH / len(runs)) * len(runs)
    for run in runs:
        run()
    devices = torch.get_device_module(device)
    graph = devices.NPUGraph() if device.type == "npu" else devices.CUDAGraph()
    with devices.graph(graph):
        for run in islice(cycle(runs), calls):
            run()

    def replay() -> float:
        start, end = (devices.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # Keeps the device busy while the timed replay is queued.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000 / calls

    # The graph holds addresses only, so the runs must keep their tensors alive.
    return partial(lambda _runs: replay(), runs)


def _copies(traffic: int, count: int, device: torch.device) -> list[Run]:
    # A kernel, as a graph may hand a plain copy to a slower copy engine.
    pairs = torch.rand(count, 2, math.ceil(traffic / 512) * 64, device=device)
    return [partial(torch.neg, source, out=target) for source, target in pairs]


def _contenders(
    peer: ModuleType, spec: Spec, mirrors: Sequence[Mirror]
) -> Iterator[tuple[Contender, ...]]:
    """Yield each of the peer's ways to do the case, with a contender for every copy of the data."""
    make = getattr(peer, spec.name, lambda **_: ())
    return zip(*(make(**mirror.arguments) for mirror in mirrors), strict=True)


def _outputs(run: Run, mirror: Mirror) -> list[torch.Tensor]:
    mirror.upload()
    result = run()
    if not isinstance(result, torch.Tensor):
        result = mirror.arguments.get("out")
    if result is not None:
        return [result.flatten().clone()]
    tensors = filter(torch.is_tensor, mirror.arguments.values())
    return [tensor.flatten().clone() for tensor in tensors if tensor.is_floating_point()]


def _agree(
    ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor], arguments: Arguments
) -> bool:
    """Whether both did the same job. A peer need not be as accurate, and its draws are its own."""
    if "logits" in arguments:
        return all(could_draw(as_array(tokens), **arguments) for tokens in (*ours, *theirs))
    for pair in zip(ours, theirs, strict=True):
        a, b = (tensor.float().nan_to_num() for tensor in pair)
        if arguments.get("dropout_prob"):
            a, b = a * (b != 0), b * (a != 0)
        if not (a - b).square().sum() < 0.05**2 * b.square().sum():
            return False
    return True
