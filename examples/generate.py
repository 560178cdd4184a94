"""Generate text with a Llama-family checkpoint, on Ferrule's operators alone.

    python examples/generate.py HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is"

Needs safetensors and tokenizers, huggingface_hub (which tokenizers brings) for a hub name, and
PyTorch for a GPU or NPU. Several prompts run as one batch over one paged cache, in engine.py.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from devices import find_device
from engine import generate
from llama_checkpoint import Checkpoint
from llama_model import CheckpointError
from tokenizers.decoders import DecodeStream

import ferrule

DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16}


def stream(model: Checkpoint, prompts: Sequence[list[int]], **settings: Any) -> None:
    """Print the first continuation as it comes, and then the others, a blank line before each."""
    decoders = [DecodeStream(prompt, skip_special_tokens=True) for prompt in prompts]
    texts = [""] * len(prompts)
    times, counts = [time.perf_counter()], []
    for chosen in generate(model, prompts, model.stop_tokens, **settings):
        times.append(time.perf_counter())
        counts.append(len(chosen))
        for index, token in chosen.items():
            if token not in model.stop_tokens:
                texts[index] += decoders[index].step(model.tokenizer, token) or ""
        print(texts[0], end="", flush=True)
        texts[0] = ""
    print(*texts, sep="\n\n", flush=True)
    phases = {
        "prompt": (sum(map(len, prompts)), times[1] - times[0]),
        "decode": (sum(counts[1:]), times[-1] - times[1]),
    }
    for name, (count, seconds) in phases.items():
        if count:
            print(f"{name}: {count} tokens, {count / seconds:.1f} tokens/s", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument(
        "prompts", nargs="+", metavar="prompt", help="taken as it is, with no chat template"
    )
    parser.add_argument("--max-tokens", type=int, default=64, metavar="N", help="by default 64")
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        help="by default bfloat16 if the checkpoint is, and otherwise float32",
    )
    parser.add_argument(
        "--temperature", type=float, default=0, metavar="T", help="by default 0: greedy"
    )
    parser.add_argument(
        "--device", type=find_device, default="cpu", help="cpu, or as PyTorch names it: cuda, npu"
    )
    options = parser.parse_intermixed_args()
    if options.max_tokens < 1 or not 0 <= options.temperature < np.inf:
        parser.error("--max-tokens must be 1 or more, and --temperature 0 or more")
    try:
        model = Checkpoint(options.model, options.device, DTYPES.get(options.dtype))
        prompts = [model.encode(text, options.max_tokens) for text in options.prompts]
        stream(model, prompts, max_tokens=options.max_tokens, temperature=options.temperature)
    except (CheckpointError, ferrule.UnsupportedError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
