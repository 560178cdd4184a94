"""Each operator's worst error against f64, beside eager PyTorch's. Prints a Markdown table.

An error is in units of the last place of the result or, where terms cancel, of the largest term.
"""

import argparse
from collections.abc import Iterable
from functools import partial

import numpy as np

from ferrule._bench import peer_torch
from ferrule._bench.contender import Contender
from ferrule._specs import SPECS, softmax
from ferrule._specs.arena import DATA_TYPES, DTYPES, FLOATING_TYPES
from ferrule._specs.draw import Draw
from ferrule._specs.spec import Case, Spec

# These two write bits that are checked exactly, and the third draws tokens.
EXACT = ("reshape_and_cache_flash", "rope_and_cache", "sample")
FLOATS = {DTYPES[name]: name for name in FLOATING_TYPES}


def worst_errors(spec: Spec, case: Case) -> tuple[str, float, float]:
    """Return the type, Ferrule's error and PyTorch's."""
    arena, arguments = case.build()
    arguments |= {"dropout_prob": 0} if "dropout_prob" in arguments else {}
    pristine = [buffer.copy() for buffer in arena.buffers]
    outputs = [output for output in spec.formula(**arguments) if output.values.dtype == np.float64]
    dtype = next(v.dtype for v in arguments.values() if getattr(v, "dtype", None) in FLOATS)

    def error_of(contender: Contender) -> float:
        for buffer, contents in zip(arena.buffers, pristine, strict=True):
            buffer[...] = contents
        result = (contender.result or contender.run)()
        worst = 0.0
        for output in outputs:
            is_result = isinstance(result, np.ndarray) and output is outputs[0]
            got = np.asarray(result if is_result else output.target)
            units = abs(got.astype(np.float64) - output.values) / output.last_place(dtype)
            counted = np.isfinite(output.values) & (output.size >= 2.0**-126)
            worst = max(worst, np.max(units, where=counted, initial=0))
        return worst

    plain = {k: v for k, v in arguments.items() if k != "dtype"}
    ours = error_of(Contender("", partial(spec.function, **arguments)))
    theirs = min(map(error_of, getattr(peer_torch, spec.name)(**plain)))
    return FLOATS[dtype], ours, theirs


def spell(units: float) -> str:
    return f"{units:.2f}" if units < 10 else f"{units:.0f}" if units < 1e4 else f"{units:.0e}"


def print_row(title: str, spec: Spec, cases: Iterable[Case]) -> None:
    errors = [worst_errors(spec, case) for case in cases]
    cells = []
    for dtype in DATA_TYPES:
        pairs = [pair for own, *pair in errors if own == dtype]
        cells.append(" / ".join(spell(max(side)) for side in zip(*pairs, strict=True)))
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=150, help="drawn cases for each operator")
    options = parser.parse_args()
    print(f"| Ferrule / PyTorch | {' | '.join(DATA_TYPES)} |\n| --- | --: | --: | --: |")
    for name, spec in SPECS.items():
        if name not in EXACT:
            draws = (Draw(f"{options.seed} {number}", 10**6) for number in range(options.count))
            print_row(f"`{name}`", spec, map(spec.draw, draws))
    every = [Case(softmax.every_value, dtype, dtype) for dtype in ("f16", "bf16")]
    print_row("`softmax` of 0 and each value", softmax.SOFTMAX, every)


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        main()
