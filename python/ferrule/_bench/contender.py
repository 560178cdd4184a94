import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from ferrule._specs.accuracy import Expected
from ferrule._specs.arena import Array
from ferrule._specs.spec import Arguments, Spec

Peers = dict[str, ModuleType]


@dataclass(frozen=True)
class Contender:
    """One way to do a case. Of several with one name, the fastest counts."""

    name: str
    run: Callable[[], object]
    # Runs it once and returns the result, if that is not left in the arguments.
    result: Callable[[], Array | None] | None = None
    # Stands in for comparing results, where those are random.
    agrees: Callable[[], bool] | None = None
    # On a device: runs it once and moves its new results to where Ferrule writes its own.
    store: Callable[[], None] | None = None


def as_users_call(spec: Spec, arguments: Arguments) -> Callable[[], object]:
    """Without a forward case's seed: one is drawn for every call, as the peers draw theirs."""
    given = {k: v for k, v in arguments.items() if k != "seed" or "grad_out" in arguments}
    call = inspect.signature(spec.function).bind(**given)
    return partial(spec.function, *call.args, **call.kwargs)


def does_the_job(contender: Contender, outputs: list[Expected], drops: bool) -> bool:
    """A peer need not be as accurate as Ferrule, and its dropout mask is its own."""
    if contender.agrees:
        return contender.agrees()
    result = (contender.result or contender.run)()
    return all(
        is_near(result if isinstance(result, np.ndarray) else output.target, output.values, drops)
        for output in outputs
    )


def is_near(actual: Any, expected: Array, drops: bool = False) -> bool:
    got, wanted = (np.asarray(array).astype(np.float32) for array in (actual, expected))
    compared = ~np.isnan(wanted)
    if drops:
        compared &= (got != 0) & (wanted != 0) & ~np.isnan(got)
    error, size = (np.sum(np.square(part), where=compared) for part in (got - wanted, wanted))
    return bool(error <= 0.05**2 * size + 1e-12)
