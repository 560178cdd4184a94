"""The architectures that are known, by what sets each apart from Llama."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from ferrule._errors import UnsupportedError


@dataclass(frozen=True)
class Family:
    name: str  # What its classes' names start with.
    window: Callable[[Any, int], int | None] = lambda config, layer: None
    has_head_norms: bool = False

    @cached_property
    def classes(self) -> SimpleNamespace:
        """transformers' classes, by the rest of their names."""
        folder = self.name.lower()
        source = vars(import_module(f"transformers.models.{folder}.modeling_{folder}"))
        return SimpleNamespace(**{name.removeprefix(self.name): source[name] for name in source})


def _window_by_layer_type(config: Any, layer: int) -> int | None:
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


FAMILIES = [
    Family("Llama"),
    Family("Mistral", window=lambda config, layer: config.sliding_window),
    Family("Qwen2", window=_window_by_layer_type),
    Family("Qwen3", window=_window_by_layer_type, has_head_norms=True),
]


def family_of(kind: type) -> Family:
    """Subclasses and remote code are refused, as they may compute anything."""
    known = {f"{family.name}ForCausalLM": family for family in FAMILIES}
    family = known.get(kind.__name__)
    if family is None or kind is not family.classes.ForCausalLM:
        raise UnsupportedError(
            f"accelerate: model is a {kind.__module__}.{kind.__qualname__}, "
            f"expected one of transformers' {', '.join(known)}"
        )
    return family
