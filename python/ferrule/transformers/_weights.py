"""Finds a model's weights, and makes sure that running its modules would do nothing else."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module
from transformers.activations import ACT2CLS

import ferrule
from ferrule.transformers._families import Family
from ferrule.transformers._packing import joined

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ATTENTIONS = ("sdpa", "eager", "flex_attention", "flash_attention_2", "flash_attention_3")
_MOST_HEAD_SIZE = 256

Projection = tuple[Tensor, Tensor | None]  # With its bias.
Norm = tuple[Tensor, float]  # With its epsilon.


class DeclinedError(Exception):
    """The call is left to the model's own code. Nothing has been changed yet."""


class Layer(NamedTuple):
    attention_norm: Norm
    query_key_value: list[Projection]  # All three, or one that joins them.
    head_norms: tuple[Norm, Norm] | None
    scale: float
    window: int | None
    output: Projection
    mlp_norm: Norm
    gate_up: list[Projection]
    down: Projection


class Weights:
    """The model's own tensors, as they are now. None is copied."""

    def __init__(self, model: Any, family: Family) -> None:
        self._family = family
        self._hooks = [every_module._global_forward_hooks, every_module._global_forward_pre_hooks]
        if any(self._hooks):
            raise DeclinedError("there is a global forward hook")
        self.config = config = model.config
        decoder = self._child(model, "model", family.classes.Model)
        self.embed = decoder.embed_tokens
        self.rotary = self._child(decoder, "rotary_emb", family.classes.RotaryEmbedding)
        any_weight = self._child(decoder, "norm", family.classes.RMSNorm).weight
        self.dtype, self.device = any_weight.dtype, any_weight.device
        self.width, self.mlp_width = config.hidden_size, config.intermediate_size
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.head_size = getattr(config, "head_dim", None) or self.width // self.heads
        self._check_settings()
        self._check_classes()
        layers = decoder.layers
        count = min(len(layers), config.num_hidden_layers)
        if not count:
            raise DeclinedError("there are no layers")
        self.layers = [self._layer(layers, index) for index in range(count)]
        self.norm = self._norm(decoder, "norm", self.width)
        self.head_module = model.lm_head
        self.head: Projection | None
        try:
            self.head = self._projection(model, "lm_head", config.vocab_size, self.width)
        except DeclinedError:
            self.head = None  # It is called, as the embedding always is.
        self._hooks += [model._forward_hooks, model._forward_pre_hooks]
        self._hook_count = sum(map(len, self._hooks))

    def have_hooks_changed(self) -> bool:
        return sum(map(len, self._hooks)) != self._hook_count

    def _check_settings(self) -> None:
        attention = self.config._attn_implementation
        if attention not in _ATTENTIONS:
            raise DeclinedError(f"the attention is {attention}")
        if not getattr(self.config, "is_causal", True):
            raise DeclinedError("the attention is not causal")
        if self.dtype not in _DTYPES:
            raise DeclinedError(f"the weights are {self.dtype}")
        if self.head_size > _MOST_HEAD_SIZE:
            raise DeclinedError(f"heads are larger than {_MOST_HEAD_SIZE}")
        try:
            ferrule.silu_and_mul(torch.empty((0, 2), device=self.device))
        except (ValueError, TypeError) as error:
            raise DeclinedError(f"the model is on {self.device}: {error}") from error

    def _check_classes(self) -> None:
        for part in ("ForCausalLM", "Model", "DecoderLayer", "Attention", "MLP", "RMSNorm"):
            forward = getattr(self._family.classes, part).forward
            if not forward.__module__.startswith("transformers."):
                raise DeclinedError(f"{forward.__module__} has patched {self._family.name}{part}")

    def _layer(self, layers: nn.ModuleList, index: int) -> Layer:
        classes, width, size = self._family.classes, self.width, self.head_size
        layer = self._child(layers, str(index), classes.DecoderLayer)
        attention = self._child(layer, "self_attn", classes.Attention)
        mlp = self._child(layer, "mlp", classes.MLP)
        self._child(mlp, "act_fn", ACT2CLS["silu"], nn.SiLU)
        if attention.training and attention.attention_dropout:
            raise DeclinedError("attention dropout is on")
        if attention.layer_idx != index or not attention.is_causal:
            raise DeclinedError("an attention layer has been moved or changed")
        head_norms = None
        if self._family.has_head_norms:
            head_norms = (
                self._norm(attention, "q_norm", size),
                self._norm(attention, "k_norm", size),
            )
        return Layer(
            attention_norm=self._norm(layer, "input_layernorm", width),
            query_key_value=_fewest(
                self._projection(attention, "q_proj", self.heads * size, width),
                self._projection(attention, "k_proj", self.kv_heads * size, width),
                self._projection(attention, "v_proj", self.kv_heads * size, width),
            ),
            head_norms=head_norms,
            scale=attention.scaling,
            window=self._family.window(self.config, index),
            output=self._projection(attention, "o_proj", width, self.heads * size),
            mlp_norm=self._norm(layer, "post_attention_layernorm", width),
            gate_up=_fewest(
                self._projection(mlp, "gate_proj", self.mlp_width, width),
                self._projection(mlp, "up_proj", self.mlp_width, width),
            ),
            down=self._projection(mlp, "down_proj", width, self.mlp_width),
        )

    def _projection(self, parent: nn.Module, name: str, rows: int, columns: int) -> Projection:
        module = self._child(parent, name, nn.Linear)
        weight = self._parameter(module, name, "weight", (rows, columns))
        has_bias = module._parameters.get("bias", True) is not None
        return weight, self._parameter(module, name, "bias", (rows,)) if has_bias else None

    def _norm(self, parent: nn.Module, name: str, width: int) -> Norm:
        module = self._child(parent, name, self._family.classes.RMSNorm)
        return self._parameter(module, name, "weight", (width,)), module.variance_epsilon

    def _parameter(
        self, module: nn.Module, owner: str, name: str, shape: tuple[int, ...]
    ) -> Tensor:
        tensor = module._parameters.get(name)
        if type(tensor) is not nn.Parameter:
            raise DeclinedError(f"{owner}.{name} is no plain parameter")
        if tensor.shape != shape or tensor.dtype != self.dtype or tensor.device != self.device:
            raise DeclinedError(f"{owner}.{name} has a shape, type or device of its own")
        return tensor.detach()  # The binding reads a plain tensor faster than a parameter.

    def _child(self, parent: nn.Module, name: str, *kinds: object) -> Any:
        module = parent._modules.get(name)
        if module is None or type(module) not in kinds:
            raise DeclinedError(f"{name} is a {type(module).__module__}.{type(module).__name__}")
        forward = vars(module).get("forward")
        if forward is not None and forward != type(module).forward.__get__(module):
            raise DeclinedError(f"{name} has a forward of its own")
        for hooks in (module._forward_hooks, module._forward_pre_hooks):
            self._hooks.append(hooks)
            if hooks and not all(map(_only_records_outputs, hooks.values())):
                raise DeclinedError(f"{name} has a hook")
        return module


def _fewest(*projections: Projection) -> list[Projection]:
    weight = joined([weight for weight, _ in projections])
    biases = [bias for _, bias in projections if bias is not None]
    bias = joined(biases) if len(biases) == len(projections) else None
    return list(projections) if weight is None or (biases and bias is None) else [(weight, bias)]


def _only_records_outputs(hook: object) -> bool:
    """transformers leaves these behind after `output_hidden_states`. They are idle without it."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"
