"""Random choices of size, shape, type and layout, for `ferrule bench --sweep`."""

import math
import random
from typing import Any

from ferrule._specs.arena import DATA_TYPES, Shape

_USUAL_ELEMENTS = 3_000_000
_GAPS_AND_ORDERS = ("padded", "stepped", "transposed", "permuted")


class Draw(random.Random):
    def __init__(self, seed: str, most_elements: int = 10 * _USUAL_ELEMENTS) -> None:
        super().__init__(seed)
        self._most = most_elements

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def between(self, least: float, most: float) -> int:
        """Evenly on a log scale. Half the lengths are round, such as 768 or 4096."""
        return self._rounded(least * (max(most, least) / least) ** self.random())

    def elements(self) -> int:
        """From one to the most, and most often a tenth of that."""
        top = math.log(self._most)
        return round(math.exp(self.triangular(0, top, max(top - math.log(10), 0))))

    def shape(self, least_rank: int = 1, most_rank: int = 4) -> Shape:
        rank = self.choice([max(least_rank, 2), self.randint(least_rank, most_rank)])
        rest = self.elements()
        lengths = []
        for _ in range(rank - 1):
            lengths.append(self.between(1, rest))
            rest = max(rest // lengths[-1], 1)
        return (self._rounded(rest), *reversed(lengths))

    def dtype(self) -> str:
        return self.choice(DATA_TYPES)

    def layout(self, chance: float = 0.35) -> Any:
        return self.choice(_GAPS_AND_ORDERS) if self.chance(chance) else "dense"

    def layouts(self, **chances: float) -> dict[str, Any]:
        """Return the options that name a layout other than the dense one."""
        drawn = {name: self.layout(chance) for name, chance in chances.items()}
        return {name: layout for name, layout in drawn.items() if layout != "dense"}

    def axis(self, shape: Shape) -> int:
        return self.randrange(len(shape)) if self.chance(0.4) else len(shape) - 1

    def heads(self) -> tuple[int, int, int]:
        """Return the KV heads, the query heads for each, and their size."""
        return (
            self.choice([1, 2, 3, 4, 8, 8, 12, 32]),
            self.choice([1, 1, 2, 3, 4, 4, 7, 8]),
            self.choice([16, 32, 64, 64, 80, 96, 128, 128, 256]),
        )

    def _rounded(self, length: float) -> int:
        step = 1 << max(int(length).bit_length() - 3, 0) if self.chance(0.5) else 1
        return max(int(length) // step * step, 1)
