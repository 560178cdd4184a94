"""`ferrule check`: every operator against its f64 formula, on this machine."""

from collections import Counter
from collections.abc import Iterable, Sequence

from tqdm import tqdm

from ferrule._specs.accuracy import MismatchError
from ferrule._specs.spec import Case, Executor, LayoutError, Spec, verify

_MOST_SHOWN = 5


def check(work: Iterable[tuple[Spec, Sequence[Case]]], execute: Executor, place: str) -> bool:
    """Print a line for each operator, and return whether every case passed."""
    passed = failed = 0
    skipped: Counter[str] = Counter()
    for spec, cases in work:
        ran = 0
        failures = []
        for case in tqdm(cases, desc=spec.name, leave=False, disable=None):
            try:
                verify(spec, case, [execute])
            except MismatchError as error:
                failures.append(error)
            except LayoutError as reason:
                skipped[str(reason)] += 1
                continue
            except Exception as error:
                raise RuntimeError(f"{spec.name} {case.name} raised an error") from error
            ran += 1
        verdict = f"{len(failures)} FAILED" if failures else "ok"
        print(f"{spec.name:<24} {ran:>5} cases on {place}: {verdict}", flush=True)
        for failure in failures[:_MOST_SHOWN]:
            print(f"  {failure}")
        passed += ran - len(failures)
        failed += len(failures)
    for why, count in skipped.items():
        print(f"{count} cases were left out, as {why}")
    print(f"{passed} passed, {failed} failed")
    return failed == 0
