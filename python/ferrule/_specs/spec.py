"""What describes an operator, and how a case is checked against that description."""

import copy
import zlib
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

import ferrule
from ferrule._specs.accuracy import Expected, MismatchError, compare
from ferrule._specs.arena import Arena, Array, bits
from ferrule._specs.draw import Draw

Arguments = dict[str, Any]


class Case:
    """A recipe for one call's arguments: `build(arena, *settings, **options)`."""

    def __init__(self, build: Callable[..., Arguments], *settings: Any, **options: Any) -> None:
        self._build, self._settings, self._options = build, settings, options
        words = [] if build.__name__ == "_arguments" else [build.__name__.strip("_")]
        words += [_spell(value) for value in settings]
        words += [
            key if value is True else f"{key}={_spell(value)}" for key, value in options.items()
        ]
        self.name = " ".join(words)

    def changed(self, change: Callable[[Arguments], Arguments]) -> "Case":
        """Return the case of the same name whose arguments have passed through `change`."""
        other = copy.copy(self)
        other._build = lambda *given, **options: change(self._build(*given, **options))
        return other

    def build(self, kind: type[Arena] = Arena) -> tuple[Arena, Arguments]:
        arena = kind(zlib.crc32(self.name.encode()))
        return arena, self._build(arena, *self._settings, **self._options)


def _spell(value: Any) -> str:
    return f"[{','.join(map(str, value))}]" if isinstance(value, tuple) else str(value)


@dataclass(frozen=True)
class Spec:
    name: str
    formula: Callable[..., list[Expected]]  # Takes the operator's own arguments.
    cases: Callable[[], Iterable[Case]]
    benchmarks: Callable[[], Iterable[Case]]
    gpu_benchmarks: Callable[[], Iterable[Case]]
    bytes_moved: Callable[..., int]  # Read plus written.
    _: KW_ONLY
    draw: Callable[[Draw], Case]
    in_place: bool = False
    # Given where the limit is reading those bytes, or this arithmetic, and not a copy.
    multiply_adds: Callable[..., int] | None = None
    large_cases: Callable[[], Iterable[Case]] = tuple  # Each takes gigabytes to check.

    @property
    def function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(ferrule, self.name)
        return function


class LayoutError(Exception):
    """An executor's kind of array cannot have a case's layout or type."""


Results = Array | tuple[Array, ...] | None
# Runs an operator on NumPy arguments by some route, leaving its writes in them.
Executor = Callable[[Spec, Arguments], Results]


def call_directly(spec: Spec, arguments: Arguments) -> Results:
    result: Results = spec.function(**arguments)
    return result


def verify(
    spec: Spec, case: Case, executors: Iterable[Executor] = (call_directly,)
) -> tuple[Arena, Arguments, list[Expected]]:
    """Raise MismatchError unless each route gives the formula's result and writes nothing else.

    Returns the case as it was built, and what is expected of it.
    """
    arena, arguments = case.build()
    with np.errstate(all="ignore"):
        outputs = spec.formula(**arguments)
    buffers_before = [buffer.copy() for buffer in arena.buffers]
    targets = [(bits(o.target), bits(o.target).copy()) for o in outputs if o.target is not None]
    for execute in executors:
        result = execute(spec, arguments)
        try:
            for index, output in enumerate(outputs):
                new = result[index] if isinstance(result, tuple) else result
                compare(np.asarray(new) if output.target is None else output.target, output)
            for target, before in targets:
                target[...] = before
            if not all(map(np.array_equal, arena.buffers, buffers_before)):
                raise MismatchError("memory outside the outputs was written")
        except MismatchError as error:
            raise MismatchError(f"{spec.name} {case.name}: {error}") from None
    return arena, arguments, outputs
