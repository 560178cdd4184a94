"""Timing by turns, so that every contender meets the same changes in the machine's speed."""

import time
import timeit
from collections.abc import Callable, Sequence

ROUNDS = 5
_WARM_UP_SECONDS = 0.005
_BATCH_SECONDS = 0.002
_TURN_SECONDS = 0.02


def race(
    runs: Sequence[Callable[[], object]],
    reset: Callable[[], None] | None = None,
    rounds: int = ROUNDS,
) -> list[float]:
    """Return each contender's seconds a call, from its best batch. `reset` precedes each turn."""
    best = [float("inf")] * len(runs)
    for _ in range(rounds):
        for index, run in enumerate(runs):
            if reset is not None:
                reset()
            _wait_for_other_threads()
            best[index] = min(best[index], _take_turn(run))
    return best


def _take_turn(run: Callable[[], object]) -> float:
    calls = 0
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _WARM_UP_SECONDS:
        run()
        calls += 1
    batch = max(1, int(_BATCH_SECONDS * calls / elapsed))
    batches = max(1, int(_TURN_SECONDS * calls / elapsed / batch))
    return min(timeit.repeat(run, number=batch, repeat=batches)) / batch


def _wait_for_other_threads() -> None:
    """Thread pools spin for a while after their last job, and would slow the next contender."""
    nap = 0.005
    for _ in range(100):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 10:
            return
