"""One line that moves a Hugging Face language model onto Ferrule: see docs/transformers.md."""

from typing import TypeVar, cast

from ferrule.transformers._model import Accelerated, accelerated_class, report
from ferrule.transformers._packing import pack

_Model = TypeVar("_Model")


def accelerate(model: _Model, *, keep_mapped: bool = False) -> _Model:
    """Run a Llama, Mistral, Qwen2 or Qwen3 causal language model on Ferrule, and return it.

    The model's class becomes a subclass of the same name. Its modules and values stay as they are.
    A call that Ferrule cannot take, such as one with gradients on, runs the model's own code.

    Args:
        model: As transformers loads it.
        keep_mapped: Leave weights that are mapped from the checkpoint's file there, where processes
            share them, instead of moving them to faster memory.

    Raises:
        ferrule.UnsupportedError: The architecture is another one. The model is unchanged.
    """
    if not isinstance(model, Accelerated):
        model.__class__ = accelerated_class(cast(type, type(model)))
    if "forward" in vars(model):  # As a map of several devices gives it.
        report("the model has a forward of its own")
    if not keep_mapped:
        pack(model)
    return model


__all__ = ["accelerate"]
