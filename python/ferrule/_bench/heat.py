"""One case on the CPU, and those that race on it."""

import math
import sys
from collections.abc import Callable, Iterable

from tqdm import tqdm

from ferrule._bench.contender import Contender, does_the_job
from ferrule._bench.report import Result
from ferrule._bench.timing import ROUNDS, race
from ferrule._specs.accuracy import MismatchError
from ferrule._specs.spec import Case, Spec, verify


class Heat:
    """Checks Ferrule against f64. `route` names the way that its calls take, unless direct."""

    def __init__(self, spec: Spec, case: Case, route: str = "") -> None:
        self._spec, self._name, self._route = spec, case.name, route
        arena, self.arguments, self._outputs = verify(spec, case)
        self._pristine = [(buffer, buffer.copy()) for buffer in arena.buffers]
        self.ours: list[Contender] = []
        self.theirs: list[Contender] = []
        self.limits: list[Contender] = []
        self._best: list[dict[str, float]] = [{}, {}, {}]

    def check(self, contender: Contender) -> Contender:
        self._reset()
        if not does_the_job(contender, self._outputs, bool(self.arguments.get("dropout_prob"))):
            raise MismatchError(f"{contender.name} gives another result for {self._spec.name}")
        return contender

    def admit(self, peer: str, ways: Callable[[], Iterable[Contender]]) -> None:
        try:
            for contender in ways():
                self.theirs.append(self.check(contender))
        except Exception as error:  # One peer's failure should not cost the whole run.
            case, reason = f"{self._spec.name} {self._name}", str(error).partition("\n")[0]
            tqdm.write(f"Leaving out {peer} for {case}: {reason}", sys.stderr)

    def run(self, rounds: int = ROUNDS) -> Result:
        """Race, and return the best times of this and any earlier race."""
        groups = (self.ours, self.theirs, self.limits)
        runs = [contender.run for group in groups for contender in group]
        seconds = iter(race(runs, self._reset if self._spec.in_place else None, rounds))
        for group, best in zip(groups, self._best, strict=True):
            for contender in group:
                best[contender.name] = min(next(seconds), best.get(contender.name, math.inf))
        ours, theirs, limits = map(dict, self._best)
        limit = max(limits.values(), default=None)
        return Result(self._spec.name, self._name, ours, theirs, limit, route=self._route)

    def _reset(self) -> None:
        for buffer, contents in self._pristine:
            buffer[...] = contents
