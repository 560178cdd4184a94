"""Forward plus backward through PyTorch's autograd, beside PyTorch eager and compiled.

The shapes are Uni-Mol's, [B*64, N, N] with -inf columns already added, and Uni-Fold's. Both sides
allocate their results. "copy" moves the same bytes into new tensors and does nothing else. Prints a
Markdown table.
"""

import argparse
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import geometric_mean

import torch
from torch import Tensor

import ferrule
from ferrule import _native
from ferrule._bench.peer_torch import plain_norm, plain_softmax_dropout
from ferrule._bench.timing import race
from ferrule._bench.torch_routes import step

Function = Callable[..., Tensor]
Maker = Callable[[torch.dtype], list[Tensor]]
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def unimol(batch: int, atoms: int, dtype: torch.dtype) -> list[Tensor]:
    scores = torch.randn(batch * 64, atoms, atoms).to(dtype)
    scores[..., -atoms // 5 :] = -torch.inf
    return [scores.requires_grad_()]


def unifold(residues: int, heads: int, dtype: torch.dtype) -> list[Tensor]:
    n = residues
    scores, bias = (torch.randn(1, rows, heads, n, n).to(dtype) for rows in (n, 1))
    mask = torch.where(torch.rand(1, n, 1, 1, n) < 0.2, -3e4, 0).to(dtype)
    return [scores.requires_grad_(), mask, bias.requires_grad_()]


def activations(shape: tuple[int, int], parameters: int, dtype: torch.dtype) -> list[Tensor]:
    sizes: list[Sequence[int]] = [shape, *[shape[1:]] * parameters]
    return [torch.randn(size).to(dtype).requires_grad_() for size in sizes]


def dropout_pair(p: float) -> tuple[Function, Function]:
    return (
        lambda x, *addends: ferrule.softmax_dropout(x, p, True, *addends),
        lambda x, *addends: plain_softmax_dropout(x, p, *addends),
    )


def shapes(seed: int | None) -> tuple[list[tuple[int, int]], ...]:
    """Return the sizes for `unimol`, `unifold` and `activations`."""
    if seed is None:
        return (
            [(8, 21), (8, 77), (1, 255)],
            [(45, 8), (128, 4)],
            [(8 * 77 * 77, 64), (616, 512), (2048, 4096)],
        )
    between = random.Random(seed).randint
    return (
        [
            (between(4, 16), between(20, 50)),
            (between(2, 8), between(51, 130)),
            (1, between(131, 256)),
        ],
        [(between(32, 64), 8), (between(65, 128), 4)],
        [
            (between(10000, 60000), between(32, 128)),
            (between(300, 3000), between(256, 1024)),
            (between(512, 2048), between(2048, 5120)),
        ],
    )


def groups(seed: int | None) -> Iterator[tuple[str, tuple[Function, Function], list[Maker]]]:
    atoms, residues, sizes = shapes(seed)
    molecules: list[Maker] = [partial(unimol, *size) for size in atoms]
    proteins: list[Maker] = [partial(unifold, *size) for size in residues]
    yield "softmax_dropout, p = 0.1", dropout_pair(0.1), molecules + proteins
    yield "softmax_dropout, p = 0", dropout_pair(0.0), proteins
    yield "softmax", (ferrule.softmax, partial(torch.softmax, dim=-1)), molecules
    norms: list[Function] = [ferrule.rms_norm, ferrule.layer_norm]
    for parameters, norm in enumerate(norms, 1):
        yield (
            norm.__name__,
            (norm, plain_norm),
            [partial(activations, size, parameters) for size in sizes],
        )


def move_bytes(x: Tensor, grad: Tensor) -> None:
    """Forward reads one tensor and writes one. Backward reads two and writes one."""
    result, gradient = (_native.empty_like(x) for _ in range(2))
    result.copy_(x)
    torch.bitwise_xor(x.view(torch.uint8), grad.view(torch.uint8), out=gradient.view(torch.uint8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile")
    parser.add_argument("--seed", type=int, help="draw other shapes from this seed")
    options = parser.parse_args()
    print("| µs a step | Case | Ferrule | eager | compiled | copy | speed-up | of limit |")
    print("| --- | --- | --: | --: | --: | --: | --: | --: |")
    summary = []
    for title, (ours, plain), makers in groups(options.seed):
        ratios = []
        for make in makers:
            for name, dtype in DTYPES.items():
                inputs = make(dtype)
                grad = torch.randn_like(inputs[0])
                functions = [ours, plain]
                if not options.eager_only:
                    torch.compiler.reset()
                    functions.append(torch.compile(plain, dynamic=False, fullgraph=True))
                leaves = [x for x in inputs if x.requires_grad]
                runs: list[Callable[[], object]] = [
                    partial(step, partial(function, *inputs), leaves, grad)
                    for function in functions
                ]
                runs.append(partial(move_bytes, inputs[0].detach(), grad))
                for run in runs:
                    run()
                *seconds, limit = race(runs)
                ratios.append(min(seconds[1:]) / seconds[0])
                cells = [f"{time * 1e6:.0f}" for time in seconds] + [""] * options.eager_only
                cells += [f"{limit * 1e6:.0f}", f"{ratios[-1]:.1f}x", f"{limit / seconds[0]:.0%}"]
                case = f"{list(inputs[0].shape)} {name}".replace(", ", ",")
                print(f"| {title} | `{case}` | {' | '.join(cells)} |", flush=True)
        summary.append(
            f"- {title}: geometric mean {geometric_mean(ratios):.1f}x, worst {min(ratios):.1f}x"
        )
    print("", *summary, sep="\n")


if __name__ == "__main__":
    main()
