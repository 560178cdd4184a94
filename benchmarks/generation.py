"""examples/generate.py's model in bf16, beside llama.cpp and the read limit.

Contenders take turns, and a figure is the median of the rounds. Prints a Markdown table.
"""

import argparse
import json
import subprocess
import sys
import time
import timeit
from functools import partial
from pathlib import Path
from statistics import median

import ml_dtypes
import numpy as np

import ferrule
from ferrule import _native

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from devices import Device
from engine import Batch
from llama_checkpoint import Checkpoint

STEPS = 64
# The batch, its prompts' length, and whether it is the prompt that is timed.
CASES = {
    "Decode, batch 1": (1, 16, False),
    "512-token prompt": (1, 512, True),
    "Decode, batch 8": (8, 16, False),
    "Decode after 4,096 tokens": (1, 4096, False),
}


def ferrule_speed(model: Checkpoint, size: int, length: int, of_prompt: bool) -> float:
    batch = Batch(model, [length + STEPS] * size)
    prompts = np.random.default_rng(0).integers(len(model.head), size=(size, length)).tolist()

    def step(new_tokens: list[list[int]]) -> list[list[int]]:
        return [[token] for token in batch.step(dict(enumerate(new_tokens))).values()]

    start = time.perf_counter()
    tokens = step(prompts)
    if of_prompt:
        return size * length / (time.perf_counter() - start)
    start = time.perf_counter()
    for _ in range(STEPS):
        tokens = step(tokens)
    return size * STEPS / (time.perf_counter() - start)


def read_limit(model: Checkpoint, size: int, length: int) -> float:
    """Return the speed of steps that only read as many bytes as the weights and the caches hold."""
    layer = sum(w.nbytes for w in vars(model.layers[0]).values() if w is not None)
    cache = (
        2 * size * (length + STEPS // 2) * model.kv_heads * model.head_size * model.dtype.itemsize
    )
    memory = np.ones(model.head.nbytes + len(model.layers) * (layer + cache), np.uint8)
    memory = memory[-memory.ctypes.data % 64 :]
    reads = (partial(_native.benchmark_read, memory, prefetching) for prefetching in (False, True))
    return size * STEPS / min(timeit.timeit(read, number=STEPS) for read in reads)


def llama_speed(command: list[str], size: int, length: int, of_prompt: bool) -> float:
    shape = ["-npl", size, "-npp", length, "-ntg", STEPS, "-c", size * (length + 256)]
    options = ["-fa", "on", "-t", ferrule.num_threads(), "--output-format", "jsonl"]
    run = subprocess.run(
        [*command, *map(str, shape + options)], capture_output=True, text=True, check=True
    )
    speed: float = json.loads(run.stdout.strip().splitlines()[-1])[
        "speed_pp" if of_prompt else "speed_tg"
    ]
    return speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--llama",
        nargs=2,
        metavar=("PROGRAM", "GGUF"),
        help="llama-batched-bench, and the model in bf16",
    )
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    model = Checkpoint(options.model, Device(), ml_dtypes.bfloat16)
    print("| Tokens a second | Ferrule | llama.cpp | read limit | speed-up | of limit |")
    print("| --- | --: | --: | --: | --: | --: |")
    for title, (size, length, of_prompt) in CASES.items():
        ours, theirs, limits = [], [], []
        for _ in range(options.rounds):
            if not of_prompt:
                limits.append(read_limit(model, size, length))
            ours.append(ferrule_speed(model, size, length, of_prompt))
            if options.llama:
                theirs.append(
                    llama_speed([options.llama[0], "-m", options.llama[1]], size, length, of_prompt)
                )
        cells = [f"{median(speeds):.0f}" if speeds else "" for speeds in (ours, theirs, limits)]
        for others, form in [(theirs, "{:.2f}x"), (limits, "{:.0%}")]:
            cells.append(form.format(median(np.divide(ours, others))) if others else "")
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
