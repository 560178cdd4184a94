"""Reads a Llama, Mistral or Qwen2 checkpoint into NumPy arrays, for generate.py."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

Array = NDArray[Any]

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

    attention_norm: Array
    qkv: Array
    qkv_bias: Array | None
    output: Array
    output_bias: Array | None
    gate_up: Array
    gate_up_bias: Array | None
    down: Array
    down_bias: Array | None
    mlp_norm: Array


class Checkpoint:
    def __init__(self, name: str, dtype: Any = None) -> None:
        """`name` is a folder or a hub name. `dtype` is by default bfloat16 if the weights are."""
        try:
            config = _read_json(_fetch(name, "*.json") / "config.json")
            self._configure(config)
            folder = _fetch(name, "model*.safetensors")
            self.tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
            self.tokenizer.no_truncation()
            self.tokenizer.no_padding()
            generation = folder / "generation_config.json"
            stops = (_read_json(generation) if generation.exists() else {}).get(
                "eos_token_id", config.get("eos_token_id")
            )
            self.stop_tokens = set(np.ravel(stops).tolist())
            self._load(_Weights(folder, dtype), config)
        except KeyError as error:
            raise CheckpointError(f"{name} has no {error}") from error
        except (OSError, ValueError, SafetensorError) as error:
            raise CheckpointError(f"cannot read {name}: {error}") from error

    def encode(self, text: str, max_tokens: int) -> list[int]:
        tokens: list[int] = self.tokenizer.encode(text).ids
        if not tokens:
            raise CheckpointError("a prompt is empty")
        if len(tokens) + max_tokens > self.max_positions:
            raise CheckpointError(
                f"a prompt of {len(tokens)} tokens and --max-tokens {max_tokens} exceed "
                f"max_position_embeddings, {self.max_positions}"
            )
        return tokens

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

    def _configure(self, config: dict[str, Any]) -> None:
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

    def _load(self, weights: "_Weights", config: dict[str, Any]) -> None:
        def layer(prefix: str) -> Layer:
            return Layer(
                weights.take(f"{prefix}.input_layernorm.weight"),
                *weights.projection(*(f"{prefix}.self_attn.{own}_proj" for own in "qkv")),
                *weights.projection(f"{prefix}.self_attn.o_proj"),
                *weights.projection(f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj"),
                *weights.projection(f"{prefix}.mlp.down_proj"),
                weights.take(f"{prefix}.post_attention_layernorm.weight"),
            )

        self.dtype = weights.dtype
        self.embedding = weights.take("model.embed_tokens.weight")
        self.layers = [layer(f"model.layers.{i}") for i in range(config["num_hidden_layers"])]
        self.final_norm = weights.take("model.norm.weight")
        tied = config.get("tie_word_embeddings", False)
        self.head = self.embedding if tied else weights.take("lm_head.weight")
        if unused := [
            name for name in weights.left if not name.endswith(("inv_freq", "lm_head.weight"))
        ]:
            raise CheckpointError(
                f"the weight {unused[0]} is for something that is not implemented"
            )


class _Weights:
    """Hands out tensors from one buffer, which NumPy puts in huge pages, as it is large."""

    _ALIGNMENT = 64
    _ROWS_AT_ONCE = 4096

    def __init__(self, folder: Path, dtype: Any) -> None:
        index = folder / "model.safetensors.index.json"
        files = (
            set(_read_json(index)["weight_map"].values())
            if index.exists()
            else {"model.safetensors"}
        )
        self.left: dict[str, tuple[Path, list[int]]] = {}
        types = set()
        for path in (folder / file for file in files):
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    self.left[name] = (path, file.get_slice(name).get_shape())
                    types.add(file.get_slice(name).get_dtype())
        self.dtype = np.dtype(dtype or (ml_dtypes.bfloat16 if "BF16" in types else np.float32))
        size = sum(
            math.prod(shape) * self.dtype.itemsize + self._ALIGNMENT
            for _, shape in self.left.values()
        )
        self._free = np.empty(size, np.uint8)

    def projection(self, *names: str) -> tuple[Array, Array | None]:
        biases = [f"{name}.bias" for name in names]
        return self.take(*(f"{name}.weight" for name in names)), self.take(*biases) if biases[
            0
        ] in self.left else None

    def take(self, *names: str) -> Array:
        """Return the tensors, stacked along their first axis."""
        parts = [(name, *self.left.pop(name)) for name in names]
        shape = (sum(own[0] for *_, own in parts), *parts[0][2][1:])
        stacked: Array = np.ndarray(
            shape, self.dtype, self._free, skip := -self._free.ctypes.data % self._ALIGNMENT
        )
        self._free = self._free[skip + stacked.nbytes :]
        rest = stacked
        for name, path, (rows, *_) in parts:
            for first in range(0, rows, self._ROWS_AT_ONCE):
                end = min(first + self._ROWS_AT_ONCE, rows)
                # Closing the file unmaps it, so the weights are never in memory twice.
                with safe_open(path, "numpy") as file:
                    rest[first:end] = file.get_slice(name)[first:end]
            rest = rest[rows:]
        return stacked


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _fetch(name: str, pattern: str) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if name.startswith(("/", ".", "~")):
        raise CheckpointError(f"there is no folder {name}")
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=pattern))
