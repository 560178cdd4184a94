"""Reads a checkpoint's files, for generate.py."""

import json
import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from devices import Array, Device
from llama_model import CheckpointError, Model
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer


class Checkpoint(Model):
    def __init__(self, name: str, device: Device, dtype: Any = None) -> None:
        """`name` is a folder or a hub name. `dtype` is by default bfloat16 if the weights are."""
        try:
            config = _read_json(_fetch(name, "*.json") / "config.json")
            super().__init__(config, device)
            folder = _fetch(name, "model*.safetensors")
            self.tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
            self.tokenizer.no_truncation()
            self.tokenizer.no_padding()
            generation = folder / "generation_config.json"
            stops = (_read_json(generation) if generation.exists() else {}).get(
                "eos_token_id", config.get("eos_token_id")
            )
            self.stop_tokens = set(np.ravel(stops).tolist())
            self.load(_Weights(folder, dtype))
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

    def take(self, *names: str) -> Array:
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
