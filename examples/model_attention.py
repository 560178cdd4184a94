"""Recompute a pretrained model's attention with Ferrule, from a real prompt, and compare.

Needs PyTorch and transformers. The model is downloaded on first use.
"""

import argparse
import sys
from collections import defaultdict
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

import ferrule

BLOCK_SIZE = 16
TOLERANCE = 1e-4
PROMPT = (
    "A ferrule is the metal band that binds the bristles of a paintbrush to its handle. "
    "Name three other tools that have one, and say what it keeps from splitting."
)


def attend(
    qkv: list[torch.Tensor], head_size: int, cos_sin_cache: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the weights and output of one layer, from its `[tokens, heads * head_size]` QKV."""
    query, key, value = (part.unflatten(-1, (-1, head_size)) for part in qkv)
    tokens, kv_heads, _ = key.shape
    ferrule.rotary_embedding(torch.arange(tokens), query, key, head_size, cos_sin_cache, True)

    # Scatter the sequence over a paged cache, and read it back through its block table.
    block_table = torch.randperm(tokens // BLOCK_SIZE + 4)
    slots = (block_table[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten()[:tokens]
    caches = torch.zeros(2, len(block_table), BLOCK_SIZE, kv_heads, head_size)
    ferrule.reshape_and_cache_flash(key, value, caches[0], caches[1], slots)
    cached = caches[:, block_table].flatten(1, 2)[:, :tokens]
    keys, values = cached.repeat_interleave(query.shape[1] // kv_heads, 2)

    weights = ferrule.causal_softmax(torch.einsum("qhd,khd->hqk", query, keys) / head_size**0.5)
    return weights, torch.einsum("hqk,khd->qhd", weights, values).flatten(1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()

    model = AutoModel.from_pretrained(options.model, dtype="float32", attn_implementation="eager")
    if model.config.model_type != "llama":
        parser.error(f"{options.model} is a {model.config.model_type} model, expected llama")
    ids = AutoTokenizer.from_pretrained(options.model)(
        options.prompt, return_tensors="pt"
    ).input_ids
    if ids.numel() == 0:
        parser.error("the prompt is empty")

    seen: dict[torch.nn.Module, dict[str, torch.Tensor]] = defaultdict(dict)

    def record(module: torch.nn.Module, inputs: Any, output: torch.Tensor) -> None:
        seen[module].update(input=inputs[0][0].clone(), output=output[0].clone())

    layers = [layer.self_attn for layer in model.layers]
    for layer in layers:
        for projection in (layer.q_proj, layer.k_proj, layer.v_proj, layer.o_proj):
            projection.register_forward_hook(record)
    with torch.no_grad():
        attentions = model(ids, output_attentions=True).attentions

    # transformers repeats each angle twice; Ferrule's table has it once.
    cos, sin = model.rotary_emb(torch.zeros(0), torch.arange(ids.numel())[None])
    table = torch.cat([cos[0].chunk(2, -1)[0], sin[0].chunk(2, -1)[0]], -1)

    errors = []
    for layer, own_weights in zip(layers, attentions, strict=True):
        qkv = [seen[part]["output"] for part in (layer.q_proj, layer.k_proj, layer.v_proj)]
        weights, output = attend(qkv, layer.head_dim, table)
        own_output = seen[layer.o_proj]["input"]
        errors.append(
            [
                (weights - own_weights[0]).abs().max(),
                (output - own_output).norm() / own_output.norm(),
            ]
        )
    weight_error, output_error = torch.tensor(errors).amax(0).tolist()

    print(f"{options.model}: {ids.numel()} tokens, {len(layers)} layers")
    print(f"largest difference in an attention weight: {weight_error:.1e}")
    print(f"largest relative error in a layer's output: {output_error:.1e}")
    matches = weight_error < TOLERANCE and output_error < TOLERANCE
    print("Ferrule matches the model." if matches else "MISMATCH.")
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
