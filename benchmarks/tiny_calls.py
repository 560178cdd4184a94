"""The fixed cost of a call from Python, on tensors of eight elements, beside PyTorch's."""

import timeit
from typing import Any

import torch

import ferrule

OURS = [
    "softmax(x, out=y)",
    "softmax(x, out=x)",
    "causal_softmax(x, out=y)",
    "softmax_dropout(x, 0.0, inplace=True)",
    "rotary_embedding(index, query, key, 8, table, True)",
    "reshape_and_cache_flash(query, key, keys, values, index)",
    "softmax(x)",
]
THEIRS = [
    "torch.neg(x, out=y)",
    "torch.softmax(x, -1, out=y)",
    "torch._softmax(x, -1, False, out=y)",
    "torch.softmax(x, -1)",
]
SHAPES = {
    "x": (1, 8),
    "y": (1, 8),
    "query": (1, 1, 8),
    "key": (1, 1, 8),
    "keys": (2, 2, 1, 8),
    "values": (2, 2, 1, 8),
}
CALLS, ROUNDS = 5000, 30


def main() -> None:
    tensors = {name: torch.randn(shape) for name, shape in SHAPES.items()}
    tensors["index"] = torch.zeros(1, dtype=torch.int64)
    tensors["table"] = torch.tensor([[0.0] * 4 + [1.0] * 4])
    functions: dict[str, Any] = vars(ferrule) | {"torch": torch}
    kinds: dict[str, dict[str, Any]] = {
        "torch": tensors,
        "numpy": {name: t.numpy() for name, t in tensors.items()},
    }
    timers = {
        (call, kind): timeit.Timer(call, globals=functions | arrays)
        for kind, arrays in kinds.items()
        for call in (OURS + THEIRS if kind == "torch" else OURS)
    }
    rounds = [{key: timer.timeit(CALLS) for key, timer in timers.items()} for _ in range(ROUNDS)]

    print("| µs a call | PyTorch tensors | NumPy arrays |\n| --- | --: | --: |")
    for call in OURS + THEIRS:
        cells = [
            f"{min(times[call, kind] for times in rounds) / CALLS * 1e6:.2f}"
            if (call, kind) in timers
            else ""
            for kind in kinds
        ]
        print(f"| `{call}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
