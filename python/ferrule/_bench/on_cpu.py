"""Measures a case on the CPU."""

from collections.abc import Iterator
from functools import partial

from ferrule import _native
from ferrule._bench import report
from ferrule._bench.contender import Contender, Peers, as_users_call
from ferrule._bench.heat import Heat
from ferrule._specs.arena import Arena
from ferrule._specs.spec import Arguments, Case, Spec

# Below this a copy takes less time than the call to it, and is no limit.
_SMALLEST_COPY = 64 * 1024


def measure(spec: Spec, case: Case, peers: Peers) -> report.Result:
    return direct_calls(spec, case, peers).run()


def direct_calls(spec: Spec, case: Case, peers: Peers) -> Heat:
    heat = Heat(spec, case)
    arguments = heat.arguments
    heat.ours.append(Contender("numpy", as_users_call(spec, arguments)))
    if "torch" in peers:
        tensors = peers["torch"].as_tensors(arguments)
        heat.ours.append(Contender("torch", as_users_call(spec, tensors)))
    for name, peer in peers.items():
        if hasattr(peer, spec.name):
            heat.admit(name, partial(getattr(peer, spec.name), **arguments))
    heat.limits += _limits(spec, arguments)
    return heat


def _limits(spec: Spec, arguments: Arguments) -> Iterator[Contender]:
    """Yield each way to do one part of the work and nothing else. The slowest part is the limit."""
    if spec.multiply_adds is None:
        yield from _copies(spec, arguments)
    elif (size := spec.bytes_moved(**arguments)) >= _SMALLEST_COPY:
        source = Arena().blank((size,), "u8")
        for prefetching in (False, True):
            yield Contender("read", partial(_native.benchmark_read, source, prefetching))
        dtype = next(iter(arguments.values())).dtype
        count = spec.multiply_adds(**arguments)
        yield Contender("arithmetic", partial(_native.benchmark_arithmetic, dtype, count))


def _copies(spec: Spec, arguments: Arguments) -> Iterator[Contender]:
    size = spec.bytes_moved(**arguments) // 2
    if size < _SMALLEST_COPY:
        return
    source = Arena().blank((size,), "u8")
    target = source if spec.in_place else Arena().blank((size,), "u8")
    for streaming in (False,) if spec.in_place else (False, True):
        yield Contender("copy", partial(_native.benchmark_copy, target, source, streaming))
