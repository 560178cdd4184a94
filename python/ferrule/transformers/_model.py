"""The subclass that an accelerated model becomes."""

import inspect
import logging
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import torch

from ferrule.transformers import _forward, _loop
from ferrule.transformers._families import family_of
from ferrule.transformers._runner import Runner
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
        if not _is_recorded():
            try:
                runner = _generating_runner(self) or Runner(Weights(self, family))
                named = dict(zip(parameters, arguments, strict=False))
                return _forward.forward(self, runner, **named, **options)
            except DeclinedError as reason:
                report(str(reason))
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

    def sample(
        self: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **inputs: Any,
    ) -> Any:
        job = input_ids, logits_processor, stopping_criteria, generation_config
        runner = _generating_runner(self)
        if runner and not synced_gpus and _loop.suits(self, generation_config, inputs):
            return _loop.sample(self, runner, *job, streamer, inputs)
        return plain._sample(self, *job, synced_gpus=synced_gpus, streamer=streamer, **inputs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _empty_model, (plain,), self.__getstate__()

    # transformers finds a model's source and names its checkpoints by these.
    names = {name: getattr(plain, name) for name in ("__module__", "__qualname__", "__doc__")}
    methods = {"forward": forward, "generate": generate, "_sample": sample, "__reduce_ex__": reduce}
    return type(plain.__name__, (plain, Accelerated), names | methods)


def _is_recorded() -> bool:
    return torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]


def _generating_runner(model: Any) -> Runner | None:
    """`generate` looks at the modules once for all its steps, unless hooks come or go."""
    owner, runner = _generating.get()
    return runner if owner is model and runner and not runner.weights.have_hooks_changed() else None


def _empty_model(plain: Any) -> Any:
    return object.__new__(accelerated_class(plain))


@cache
def report(reason: str) -> None:
    logging.getLogger("ferrule").warning("Ferrule leaves calls to transformers: %s.", reason)
