"""`model.generate` in bf16 with and without `accelerate`, beside the read limit.

Contenders take turns, and a figure is the median of the rounds. Prints Markdown tables.
"""

import argparse
import multiprocessing
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from ferrule import _native
from ferrule.transformers import accelerate
from ferrule.transformers._forward import CACHE

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
# Published models' shapes, which get random weights.
SHAPES = {
    "Qwen2.5-0.5B": ("qwen2", 151936, 896, 4864, 24, 14, 2, 64),
    "Qwen3-0.6B": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128),
    "Llama-3.2-1B": ("llama", 128256, 2048, 8192, 16, 32, 8, 64),
    "Danube3-500M": ("mistral", 32000, 1536, 4096, 16, 16, 8, 96),
}
MIXED = (23, 61, 97, 140, 178, 215, 260, 301)


class Case(NamedTuple):
    title: str
    lengths: tuple[int, ...]
    steps: int  # Of decoding, which are timed. With none, the first token is.


CASES = {
    "one": Case("Batch 1", (32,), 24),
    "mixed": Case("Batch 8, mixed lengths", MIXED, 12),
    "long": Case("After 4,096 tokens", (4096,), 12),
    "first": Case("First token after 512", (512,), 0),
}


def checkpoint(name: str, folder: Path) -> str:
    """Random weights are saved too, so that every model is loaded as a user's is."""
    if name not in SHAPES:
        return name
    if not (folder / name).exists():
        family, *sizes = SHAPES[name]
        settings = dict(zip(SIZES, sizes, strict=True))
        settings |= {"max_position_embeddings": 8192, "tie_word_embeddings": family != "mistral"}
        config = transformers.AutoConfig.for_model(family, **settings, sliding_window=None)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder / name)
    return str(folder / name)


def load(path: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)


def generate(model: Any, case: Case, **options: Any) -> None:
    width = max(case.lengths)
    mask = (torch.arange(width).flip(0) < torch.tensor(case.lengths)[:, None]).long()
    tokens = torch.randint(3, 1000, mask.shape) * mask
    # The stop token is watched for, but never comes.
    ending = {"max_new_tokens": case.steps + 1, "eos_token_id": model.config.vocab_size}
    model.generate(
        tokens, attention_mask=mask, do_sample=False, pad_token_id=0, **ending, **options
    )


class Stopwatch:
    """A streamer, which is given the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def seconds(model: Any, case: Case, compiles: bool = False) -> float:
    """For a step of decoding, from a cache of random keys and values, or for the first token."""
    if not case.steps:
        return timeit.timeit(partial(generate, model, case), "gc.enable()", number=1)
    config, width = model.config, max(case.lengths)
    options: dict[str, Any] = {CACHE: transformers.DynamicCache(config=config)}
    if compiles:
        options[CACHE] = transformers.StaticCache(config, max_cache_len=width + case.steps)
        options["compile_config"] = transformers.CompileConfig(fullgraph=True)
        options["compile_config"]._compile_all_devices = True
    shape = (len(case.lengths), config.num_key_value_heads, width - 1, head_size(config))
    states = torch.randn(shape).bfloat16()
    for layer in range(config.num_hidden_layers):
        options[CACHE].update(states, states, layer)
    watch = Stopwatch()
    generate(model, case, streamer=watch, **options)
    return (watch.times[-1] - watch.times[1]) / case.steps


def read_limit(model: Any, case: Case) -> float:
    """The seconds that it takes only to read as many bytes as a step's weights, keys and values."""
    config = model.config
    weights = [*model.model.layers.parameters(), model.lm_head.weight]
    tokens = sum(case.lengths) + len(case.lengths) * case.steps // 2
    cache = 4 * tokens * config.num_hidden_layers * config.num_key_value_heads * head_size(config)
    memory = torch.from_numpy(np.ones(sum(weight.nbytes for weight in weights) + cache, np.uint8))
    memory = memory[-memory.data_ptr() % 64 :]
    reads = (partial(_native.benchmark_read, memory, prefetching) for prefetching in (False, True))
    return min(timeit.timeit(read, number=4) for read in reads) / 4


def speed_row(plain: Any, fast: Any, case: Case, rounds: int, compiles: bool) -> list[str]:
    theirs, ours, limits = [], [], []
    for _ in range(rounds):
        theirs.append(seconds(plain, case, compiles))
        ours.append(seconds(fast, case))
        if case.steps:
            limits.append(read_limit(fast, case))
    cells = [f"{median(times) * 1e3:.1f}" if times else "" for times in (theirs, ours, limits)]
    share = f"{median(np.divide(limits, ours)):.0%}" if limits else ""
    return [*cells, f"{median(np.divide(theirs, ours)):.2f}x", share]


def start_up(model: Any, case: Case, compiles: bool = False) -> str:
    return f"{timeit.timeit(partial(seconds, model, case, compiles), number=1):.1f}"


def peak_mib(path: str, case: Case, accelerates: bool) -> str:
    """The most that a new process has resident, from its start to the end of one `generate`."""
    generate(accelerate(load(path)) if accelerates else load(path), case)
    # getrusage would count the parent's peak too.
    return str(int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024)


def memory_row(path: str, case: Case) -> list[str]:
    def measure(accelerates: bool) -> str:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(peak_mib, path, case, accelerates).result()

    return [measure(False), measure(True)]


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = f"a hub name, a folder, or one of {', '.join(SHAPES)}"
    parser.add_argument("models", nargs="*", default=[PRETRAINED, *SHAPES], help=names)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path("build/random-models"))
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--compile", action="store_true", help="the peer compiles, on a static cache")
    kind.add_argument("--memory", action="store_true", help="measure peak memory instead")
    options = parser.parse_args()
    columns = ["plain, ms", "Ferrule, ms", "read limit, ms", "speed-up", "of limit"]
    columns += ["plain's first call, s", "Ferrule's, s"]
    columns = ["plain, MiB", "Ferrule, MiB"] if options.memory else columns
    print_row("Model", "Case", *columns)
    print_row("---", "---", *["--:"] * len(columns))
    for name in options.models:
        path = checkpoint(name, options.folder)
        for case in map(CASES.__getitem__, options.cases):
            if options.memory:
                print_row(name, case.title, *memory_row(path, case))
            elif case.steps or not options.compile:  # transformers compiles only decoding.
                torch.compiler.reset()
                plain, fast = load(path), accelerate(load(path))
                first_calls = start_up(plain, case, options.compile), start_up(fast, case)
                row = speed_row(plain, fast, case, options.rounds, options.compile)
                print_row(name, case.title, *row, *first_calls)


if __name__ == "__main__":
    main()
