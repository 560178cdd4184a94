from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ferrule._specs.accuracy import MismatchError
from ferrule._specs.arena import Array
from ferrule._specs.spec import Arguments, Spec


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
    return partial(spec.function, **given)


def check_peer(peer: Contender, spec: Spec, arguments: Arguments) -> None:
    """Raise MismatchError unless the peer does the same job. It need not be as accurate."""
    if not (peer.agrees() if peer.agrees else _gives_the_formula(peer, spec, arguments)):
        raise MismatchError(f"{peer.name} gives another result for {spec.name}")


def _gives_the_formula(peer: Contender, spec: Spec, arguments: Arguments) -> bool:
    with np.errstate(all="ignore"):
        outputs = spec.formula(**arguments)
    result = (peer.result or peer.run)()
    for output in outputs:
        actual = result if isinstance(result, np.ndarray) else np.asarray(output.target)
        got, wanted = actual.astype(np.float64), output.values.astype(np.float64)
        compared = ~np.isnan(wanted)
        if arguments.get("dropout_prob"):  # Its mask is its own.
            compared &= (got != 0) & (wanted != 0)
        error, size = (np.linalg.norm(part[compared]) for part in (got - wanted, wanted))
        if not error < 0.05 * size:
            return False
    return True
