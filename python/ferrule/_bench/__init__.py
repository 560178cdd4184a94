"""`ferrule bench`: each operator beside its installed peers and the copy limit."""

import importlib
import json
import sys
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
from tqdm import tqdm

from ferrule import _native
from ferrule._bench import report
from ferrule._bench.contender import Contender, check_peer
from ferrule._bench.timing import race
from ferrule._info import describe
from ferrule._specs.arena import Arena
from ferrule._specs.spec import Arguments, Case, Spec, verify

# Each is a module here with a VERSION, and for each operator that the peer has, a function of the
# operator's arguments that yields contenders. Importing it fails if the peer is not installed.
PEERS = ("torch", "torch_compile", "onnxruntime", "onednn")

# Below this a copy takes less time than the call to it, and is no limit.
_SMALLEST_COPY = 64 * 1024


def bench(
    cases: Sequence[tuple[Spec, Case]], skip: Collection[str], as_json: bool, plot: Path | None
) -> None:
    peers = load_peers(skip)
    results = []
    # A run takes minutes, so progress shows in a log too.
    with tqdm(cases, unit="case", leave=False) as progress:
        for spec, case in progress:
            progress.set_description(f"{spec.name} {case.name}")
            results.append(measure(spec, case, peers))
    setting = describe() | {name: peer.VERSION for name, peer in peers.items()}
    if as_json:
        print(json.dumps(report.as_data(setting, results), indent=1))
    else:
        print(report.as_table(setting, results))
    if plot is not None:
        importlib.import_module("ferrule._bench.plot").draw(setting, results, plot)


def load_peers(skip: Collection[str] = ()) -> dict[str, ModuleType]:
    peers = {}
    for name in PEERS:
        if name not in skip:
            try:
                peers[name] = importlib.import_module(f"ferrule._bench.peer_{name}")
            except (ImportError, OSError) as error:
                print(f"Leaving out {name}: {error}", file=sys.stderr)
    return peers


def measure(spec: Spec, case: Case, peers: dict[str, ModuleType]) -> report.Result:
    verify(spec, case)
    arena, arguments = case.build()
    pristine = [buffer.copy() for buffer in arena.buffers]

    def reset() -> None:
        for buffer, contents in zip(arena.buffers, pristine, strict=True):
            buffer[...] = contents

    ours = [Contender("numpy", _bind(spec, arguments))]
    if "torch" in peers:
        ours.append(Contender("torch", _bind(spec, peers["torch"].as_tensors(arguments))))
    theirs = []
    for name, peer in peers.items():
        try:
            for contender in getattr(peer, spec.name, lambda **_: ())(**arguments):
                reset()
                check_peer(contender, spec, arguments)
                theirs.append(contender)
        except Exception as error:  # One peer's failure should not cost the whole run.
            tqdm.write(f"Leaving out {name} for {spec.name} {case.name}: {error}", sys.stderr)

    groups = [ours, theirs, list(_copies(spec, arguments))]
    seconds = iter(
        race([c.run for group in groups for c in group], reset if spec.in_place else None)
    )
    times: list[dict[str, float]] = [{}, {}, {}]
    for group, best in zip(groups, times, strict=True):
        for contender in group:
            best[contender.name] = min(next(seconds), best.get(contender.name, np.inf))
    return report.Result(spec.name, case.name, times[0], times[1], times[2].get("copy"))


def _bind(spec: Spec, arguments: Arguments) -> partial[object]:
    # As users call it: a seed is drawn for every call, as the peers draw theirs.
    return partial(spec.function, **{k: v for k, v in arguments.items() if k != "seed"})


def _copies(spec: Spec, arguments: Arguments) -> Iterator[Contender]:
    """Yield each way to move the operator's bytes and do nothing else. The fastest is the limit."""
    size = spec.bytes_moved(**arguments) // 2
    if size < _SMALLEST_COPY:
        return
    source = Arena().blank((size,), "u8")
    target = source if spec.in_place else Arena().blank((size,), "u8")
    for streaming in (False,) if spec.in_place else (False, True):
        yield Contender("copy", partial(_native.benchmark_copy, target, source, streaming))
