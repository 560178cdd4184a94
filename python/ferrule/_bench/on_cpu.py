"""Measures a case on the CPU."""

import sys
from collections.abc import Iterator
from functools import partial
from types import ModuleType

import numpy as np
from tqdm import tqdm

from ferrule import _native
from ferrule._bench import report
from ferrule._bench.contender import Contender, as_users_call, check_peer
from ferrule._bench.timing import race
from ferrule._specs.arena import Arena
from ferrule._specs.spec import Arguments, Case, Spec, verify

# Below this a copy takes less time than the call to it, and is no limit.
_SMALLEST_COPY = 64 * 1024


def measure(spec: Spec, case: Case, peers: dict[str, ModuleType]) -> report.Result:
    verify(spec, case)
    arena, arguments = case.build()
    pristine = [buffer.copy() for buffer in arena.buffers]

    def reset() -> None:
        for buffer, contents in zip(arena.buffers, pristine, strict=True):
            buffer[...] = contents

    ours = [Contender("numpy", as_users_call(spec, arguments))]
    if "torch" in peers:
        ours.append(Contender("torch", as_users_call(spec, peers["torch"].as_tensors(arguments))))
    theirs = []
    for name, peer in peers.items():
        try:
            for contender in getattr(peer, spec.name, lambda **_: ())(**arguments):
                reset()
                check_peer(contender, spec, arguments)
                theirs.append(contender)
        except Exception as error:  # One peer's failure should not cost the whole run.
            tqdm.write(f"Leaving out {name} for {spec.name} {case.name}: {error}", sys.stderr)

    groups = [ours, theirs, list(_limits(spec, arguments))]
    seconds = iter(
        race([c.run for group in groups for c in group], reset if spec.in_place else None)
    )
    times: list[dict[str, float]] = [{}, {}, {}]
    for group, best in zip(groups, times, strict=True):
        for contender in group:
            best[contender.name] = min(next(seconds), best.get(contender.name, np.inf))
    return report.Result(
        spec.name, case.name, times[0], times[1], max(times[2].values(), default=None)
    )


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
