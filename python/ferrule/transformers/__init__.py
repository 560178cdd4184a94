"""One line that moves a Hugging Face language model onto Ferrule: see docs/transformers.md."""

from typing import TypeVar

from ferrule.transformers._model import Accelerated, accelerated_class, report

_Model = TypeVar("_Model")


def accelerate(model: _Model) -> _Model:
    """Run a Llama, Mistral, Qwen2 or Qwen3 causal language model on Ferrule, and return it.

    The model's class becomes a subclass of the same name. Its modules and weights stay as they are.
    A call that Ferrule cannot take, such as one with gradients on, runs the model's own code.

    Raises:
        ferrule.UnsupportedError: The architecture is another one. The model is unchanged.
    """
    if not isinstance(model, Accelerated):
        model.__class__ = accelerated_class(type(model))
    if "forward" in vars(model):  # As a map of several devices gives it.
        report("the model has a forward of its own")
    return model


__all__ = ["accelerate"]
