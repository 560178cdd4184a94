"""`ferrule check`: every operator against its f64 formula, on this machine."""

from collections.abc import Iterable

from tqdm import tqdm

import ferrule
from ferrule._specs.accuracy import MismatchError
from ferrule._specs.spec import Spec, verify

_MOST_SHOWN = 5


def check(specs: Iterable[Spec]) -> bool:
    """Print a line for each operator, and return whether every case passed."""
    passed = failed = 0
    for spec in specs:
        cases = list(spec.cases())
        failures = []
        for case in tqdm(cases, desc=spec.name, leave=False, disable=None):
            try:
                verify(spec, case)
            except MismatchError as error:
                failures.append(error)
        verdict = f"{len(failures)} FAILED" if failures else "ok"
        print(f"{spec.name:<24} {len(cases):>5} cases on {ferrule.cpu_target()}: {verdict}")
        for failure in failures[:_MOST_SHOWN]:
            print(f"  {failure}")
        passed += len(cases) - len(failures)
        failed += len(failures)
    print(f"{passed} passed, {failed} failed")
    return failed == 0
