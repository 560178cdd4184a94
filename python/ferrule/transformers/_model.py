"""The subclass that an accelerated model becomes."""

import inspect
import logging
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import torch

from ferrule.transformers._families import family_of
from ferrule.transformers._forward import Runner
from ferrule.transformers._weights import DeclinedError, Weights

_generating: ContextVar[tuple[Any, Runner | None]] = ContextVar("generating", default=(None, None))


class Accelerated:
    """Marks the classes that `accelerated_class` makes."""


@cache
def accelerated_class(plain: Any) -> type:
    family = family_of(plain)
    parameters = list(inspect.signature(plain.forward).parameters)[1:]

    @wraps(plain.forward)
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        if not (torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing()):
            try:
                model, runner = _generating.get()
                if model is not self or runner is None or runner.weights.have_hooks_changed():
                    runner = Runner(Weights(self, family))
                return runner.forward(self, **dict(zip(parameters, arguments)), **options)  # noqa: B905
            except DeclinedError as reason:
                _report(str(reason))
        return plain.forward(self, *arguments, **options)

    @wraps(plain.generate)
    def generate(self: Any, *arguments: Any, **options: Any) -> Any:
        try:
            runner = Runner(Weights(self, family), options.get("max_new_tokens"))
        except DeclinedError:
            runner = None
        outer = _generating.set((self, runner))
        try:
            return plain.generate(self, *arguments, **options)
        finally:
            _generating.reset(outer)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _empty_model, (plain,), self.__getstate__()

    # transformers finds a model's source and names its checkpoints by these.
    names = {name: getattr(plain, name) for name in ("__module__", "__qualname__", "__doc__")}
    methods = {"forward": forward, "generate": generate, "__reduce_ex__": reduce}
    return type(plain.__name__, (plain, Accelerated), names | methods)


def _empty_model(plain: Any) -> Any:
    return object.__new__(accelerated_class(plain))


@cache
def _report(reason: str) -> None:
    logging.getLogger("ferrule").warning("Ferrule leaves this call to transformers: %s.", reason)
