"""log_softmax and its gradient, on the cases of softmax and of its gradient."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ferrule._specs import softmax, softmax_backward
from ferrule._specs.accuracy import Expected
from ferrule._specs.arena import Array
from ferrule._specs.spec import Arguments, Case


def _formula(
    x: Array, dim: int = -1, dtype: Any = None, out: Array | None = None
) -> list[Expected]:
    wide = x.astype(np.float64)
    axes = dim if x.ndim else None
    exponents = wide - wide.max(axes, keepdims=True, initial=-np.inf)
    total = np.exp(exponents).sum(axes, np.longdouble, keepdims=True)
    values = np.asarray(exponents - np.log(total).astype(np.float64))
    # Near 0, the result is the logarithm of a sum that was rounded beside its largest term, 1.
    least = 1 if (x if out is None else out).itemsize > 2 else 2**-6
    return [Expected(values, out, np.asarray(np.fmax(abs(values), least)), row_axis=dim)]


def _backward_formula(
    grad_out: Array, log_probabilities: Array, out: Array | None, dim: int = -1
) -> list[Expected]:
    g, p = grad_out.astype(np.float64), np.exp(log_probabilities.astype(np.float64))
    axes = dim if g.ndim else None
    total = g.sum(axes, np.longdouble, keepdims=True).astype(np.float64)
    size = np.maximum(abs(g), p * np.fmax(abs(total), np.sqrt((g * g).sum(axes, keepdims=True))))
    return [Expected(np.asarray(g - p * total), out, np.asarray(size), row_axis=dim)]


def _take_logarithm(arguments: Arguments) -> Arguments:
    saved = arguments.pop("probabilities")
    with np.errstate(all="ignore"):
        saved[...] = np.log(saved.astype(np.float64))
    return arguments | {"log_probabilities": saved}


def backward_case(case: Case) -> Case:
    return case.changed(_take_logarithm)


def _backward_cases(cases: Callable[[], Iterable[Case]]) -> Callable[[], Iterable[Case]]:
    return lambda: map(backward_case, cases())


_GRADIENT = softmax_backward.SOFTMAX
SPECS = [
    replace(
        softmax.SOFTMAX,
        name="log_softmax",
        formula=_formula,
        cases=softmax.axis_cases,
        large_cases=tuple,
    ),
    replace(
        _GRADIENT,
        name="log_softmax_backward",
        formula=_backward_formula,
        cases=_backward_cases(_GRADIENT.cases),
        benchmarks=_backward_cases(_GRADIENT.benchmarks),
        gpu_benchmarks=_backward_cases(_GRADIENT.gpu_benchmarks),
        draw=lambda draw: backward_case(_GRADIENT.draw(draw)),
    ),
]
