"""`ferrule bench`: each operator beside its installed peers and the hardware's limit."""

import importlib
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tqdm import tqdm

import ferrule
from ferrule._bench import report
from ferrule._bench.contender import Peers
from ferrule._specs.spec import Case, Spec

# Each is a module here with a VERSION, and for each operator that the peer has, a function of the
# operator's arguments that yields contenders. Importing it fails if the peer is not installed.
CPU_PEERS = ("torch", "torch_compile", "onnxruntime", "onednn", "transformers")
GPU_PEERS = ("torch", "torch_compile", "sdpa", "unfused", "flashinfer", "liger")
NPU_PEERS = ("torch", "torch_npu")

_SIMD_VARIABLES = ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")
_PEERS_NAMES_FOR = {
    "AVX512": ("avx512", "AVX512_CORE", "AVX512"),
    "AVX2": ("avx2", "AVX2", "AVX2"),
    "SSE2": ("default", "SSE41", "SSE4_2"),
}


def bench(
    cases: Sequence[tuple[Spec, Case, Callable[[], report.Result]]],
    setting: dict[str, str],
    show: Callable[[dict[str, str], Sequence[report.Result]], str],
    plot: Path | None,
) -> None:
    results = []
    try:
        # A run takes minutes, so progress shows in a log too.
        with tqdm(cases, unit="case", leave=False) as progress:
            for spec, case, measure in progress:
                progress.set_description(f"{spec.name} {case.name}")
                results.append(measure())
    finally:  # An error or Ctrl-C does not cost what is already measured.
        print(show(setting, results), flush=True)
    if plot is not None:
        importlib.import_module("ferrule._bench.plot").draw(setting, results, plot)


def hold_peers_to(target: str) -> list[str]:
    """Keep peers that are yet to load from wider instructions. Returns those that cannot be."""
    if target not in _PEERS_NAMES_FOR or target == ferrule.cpu_targets()[0]:
        return []
    for variable, name in zip(_SIMD_VARIABLES, _PEERS_NAMES_FOR[target], strict=True):
        os.environ.setdefault(variable, name)
    return ["onnxruntime"]


def load_peers(names: Iterable[str]) -> Peers:
    peers = {}
    for name in names:
        try:
            peers[name] = importlib.import_module(f"ferrule._bench.peer_{name}")
        except Exception as error:  # A broken installation can raise anything.
            print(f"Leaving out {name}: {error}", file=sys.stderr)
    return peers
