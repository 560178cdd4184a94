"""`ferrule bench`: each operator beside its installed peers and the hardware's limit."""

import importlib
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import ModuleType

from tqdm import tqdm

from ferrule._bench import report
from ferrule._specs.spec import Case, Spec

# Each is a module here with a VERSION, and for each operator that the peer has, a function of the
# operator's arguments that yields contenders. Importing it fails if the peer is not installed.
CPU_PEERS = ("torch", "torch_compile", "onnxruntime", "onednn", "transformers")
GPU_PEERS = ("torch", "torch_compile", "sdpa", "unfused", "flashinfer", "liger")
NPU_PEERS = ("torch", "torch_npu")

Peers = dict[str, ModuleType]


def bench(
    cases: Sequence[tuple[Spec, Case]],
    measure: Callable[[Spec, Case, Peers], report.Result],
    peers: Peers,
    setting: dict[str, str],
    as_json: bool,
    plot: Path | None,
) -> None:
    results = []
    try:
        # A run takes minutes, so progress shows in a log too.
        with tqdm(cases, unit="case", leave=False) as progress:
            for spec, case in progress:
                progress.set_description(f"{spec.name} {case.name}")
                results.append(measure(spec, case, peers))
    finally:  # An error or Ctrl-C does not cost what is already measured.
        setting = setting | {name: peer.VERSION for name, peer in peers.items()}
        if as_json:
            print(json.dumps(report.as_data(setting, results), indent=1), flush=True)
        else:
            print(report.as_table(setting, results), flush=True)
    if plot is not None:
        importlib.import_module("ferrule._bench.plot").draw(setting, results, plot)


def load_peers(names: Iterable[str]) -> Peers:
    peers = {}
    for name in names:
        try:
            peers[name] = importlib.import_module(f"ferrule._bench.peer_{name}")
        except Exception as error:  # A broken installation can raise anything.
            print(f"Leaving out {name}: {error}", file=sys.stderr)
    return peers
