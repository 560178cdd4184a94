"""A Llama, Mistral or Qwen2 model's settings and weights, for generate.py."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from devices import Array, Device, Tensor

# The values that are implemented, for each setting that changes the model. None is absent.
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("llama", "mistral", "qwen2"),
    "hidden_act": (None, "silu", "swish"),
    "quantization_config": (None,),
    "auto_map": (None,),
    "partial_rotary_factor": (None, 1),
    "rope_interleaved": (None, False),
    "use_sliding_window": (None, False),
    "attn_logit_softcapping": (None,),
    "final_logit_softcapping": (None,),
    "is_causal": (None, True),
}
ROPE_TYPES = ("default", "linear", "llama3")


class CheckpointError(Exception):
    pass


@dataclass(frozen=True)
class Layer:
    """Projections that read the same input are stacked into one."""

    attention_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None
    output: Tensor
    output_bias: Tensor | None
    gate_up: Tensor
    gate_up_bias: Tensor | None
    down: Tensor
    down_bias: Tensor | None
    mlp_norm: Tensor


class Weights(Protocol):
    """Tensors by their names in a checkpoint."""

    dtype: np.dtype[Any]
    left: dict[str, Any]  # Those not yet taken.

    def take(self, *names: str) -> Array:
        """Return the tensors, stacked along their first axis."""


class Model:
    def __init__(self, config: dict[str, Any], device: Device) -> None:
        """`config` is what config.json holds. The weights follow, by `load`."""
        self.device = device
        rope_setting = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        rope = config.get(rope_setting) or {}
        self._rope = {
            "rope_theta": config.get("rope_theta", 1e4),
            "rope_type": rope.get("type", "default"),
        } | rope
        for setting, allowed in IMPLEMENTED.items():
            if (value := (config | rope).get(setting)) not in allowed:
                raise CheckpointError(f"{setting} is {value!r}, which is not implemented")
        if (kind := self._rope["rope_type"]) not in ROPE_TYPES:
            raise CheckpointError(
                f"{rope_setting} has rope_type {kind!r}, which is not implemented"
            )
        if set(config.get("layer_types") or ()) - {"full_attention"}:
            raise CheckpointError(
                "layer_types has more than full_attention, which is not implemented"
            )
        self._depth: int = config["num_hidden_layers"]
        self._tied: bool = config.get("tie_word_embeddings", False)
        self.heads: int = config["num_attention_heads"]
        self.kv_heads: int = config.get("num_key_value_heads") or self.heads
        self.head_size: int = config.get("head_dim") or config["hidden_size"] // self.heads
        self.mlp_size: int = config["intermediate_size"]
        self.eps: float = config.get("rms_norm_eps", 1e-6)
        self.max_positions: int = config["max_position_embeddings"]
        self.window: int | None = (
            config.get("sliding_window", 4096) if config["model_type"] == "mistral" else None
        )
        self.cos_sin_table(1)  # Fails now if a parameter is missing.

    def load(self, weights: Weights) -> None:
        def take(*names: str) -> Tensor:
            return self.device.put(weights.take(*names))

        def projection(*names: str) -> tuple[Tensor, Tensor | None]:
            biases = [f"{name}.bias" for name in names]
            bias = take(*biases) if biases[0] in weights.left else None
            return take(*(f"{name}.weight" for name in names)), bias

        def layer(prefix: str) -> Layer:
            return Layer(
                take(f"{prefix}.input_layernorm.weight"),
                *projection(*(f"{prefix}.self_attn.{own}_proj" for own in "qkv")),
                *projection(f"{prefix}.self_attn.o_proj"),
                *projection(f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj"),
                *projection(f"{prefix}.mlp.down_proj"),
                take(f"{prefix}.post_attention_layernorm.weight"),
            )

        self.dtype = weights.dtype
        self.embedding = take("model.embed_tokens.weight")
        self.layers = [layer(f"model.layers.{i}") for i in range(self._depth)]
        self.final_norm = take("model.norm.weight")
        self.head = self.embedding if self._tied else take("lm_head.weight")
        if unused := [
            name for name in weights.left if not name.endswith(("inv_freq", "lm_head.weight"))
        ]:
            raise CheckpointError(
                f"the weight {unused[0]} is for something that is not implemented"
            )

    def cos_sin_table(self, positions: int) -> Array:
        rope = self._rope
        frequencies = rope["rope_theta"] ** -(np.arange(0, self.head_size, 2) / self.head_size)
        if rope["rope_type"] == "linear":
            frequencies /= rope["factor"]
        elif rope["rope_type"] == "llama3":
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
            band = [rope["low_freq_factor"], rope["high_freq_factor"]]
            frequencies *= np.interp(turns, band, [1 / rope["factor"], 1])
        angles = np.outer(np.arange(positions), frequencies)
        return np.concatenate([np.cos(angles), np.sin(angles)], -1, dtype=np.float32)
