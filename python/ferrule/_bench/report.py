"""Benchmark results as data and as a table."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from statistics import geometric_mean
from typing import Any


@dataclass(frozen=True)
class Result:
    """Times are in seconds a call."""

    operator: str
    case: str
    ferrule: dict[str, float]  # By the kind of array passed.
    peers: dict[str, float]
    limit: float | None  # Of moving the same bytes, or of the same arithmetic.
    targets: dict[str, float] = field(default_factory=dict)  # As `h100_targets` gives them.

    @property
    def seconds(self) -> float:
        """Ratios use Ferrule's slower interface."""
        return max(self.ferrule.values())

    @property
    def speedup(self) -> float | None:
        return min(self.peers.values()) / self.seconds if self.peers else None

    @property
    def share_of_limit(self) -> float | None:
        return None if self.limit is None else self.limit / self.seconds


def _verdicts(result: Result) -> Iterator[str]:
    ratios = {
        "limit": result.share_of_limit,
        "fastest peer": result.speedup,
        **{peer: seconds / result.seconds for peer, seconds in result.peers.items()},
    }
    for name, least in result.targets.items():
        form = "{:.0%}" if name == "limit" else "{:.2f}x"
        if (ratio := ratios.get(name)) is None:
            verdict = "not measured"
        else:
            verdict = f"{form.format(ratio)}, {'met' if ratio >= least else 'MISSED'}"
        yield f"{form.format(least)} of {name}: {verdict}"


def by_operator(results: Sequence[Result]) -> Iterator[tuple[str, list[Result]]]:
    for operator, group in groupby(results, lambda result: result.operator):
        yield operator, list(group)


def _summarise(results: Sequence[Result]) -> dict[str, dict[str, Any]]:
    """Return the geometric mean and the worst speed-up, over the fastest peer and over each."""
    ratios: dict[str, list[tuple[float, str]]] = {}
    for result in results:
        if result.peers:
            for peer, seconds in {
                "fastest peer": min(result.peers.values()),
                **result.peers,
            }.items():
                ratios.setdefault(peer, []).append((seconds / result.seconds, result.case))
    return {
        peer: {
            "cases": len(cases),
            "geometric_mean": geometric_mean(ratio for ratio, _ in cases),
            "worst": min(cases)[0],
            "worst_case": min(cases)[1],
        }
        for peer, cases in ratios.items()
    }


def as_data(setting: dict[str, str], results: Sequence[Result]) -> dict[str, Any]:
    return {
        "setting": setting,
        "results": [
            asdict(result) | {"speedup": result.speedup, "share_of_limit": result.share_of_limit}
            for result in results
        ],
        "summary": {operator: _summarise(group) for operator, group in by_operator(results)},
    }


def as_table(setting: dict[str, str], results: Sequence[Result]) -> str:
    """Return Markdown that also reads well in a terminal."""
    lines = ["; ".join(f"{name}: {value}" for name, value in setting.items())]
    for operator, group in by_operator(results):
        ours = list(group[0].ferrule)
        peers = list(dict.fromkeys(peer for result in group for peer in result.peers))
        rows = [
            ["µs a call", *(f"Ferrule, {k}" for k in ours), *peers, "limit", "speed-up", "of limit"]
        ]
        for result in group:
            times = [*result.ferrule.values(), *map(result.peers.get, peers), result.limit]
            rows.append(
                [
                    result.case,
                    *map(_microseconds, times),
                    "" if result.speedup is None else f"{result.speedup:.2f}x",
                    "" if result.share_of_limit is None else f"{result.share_of_limit:.0%}",
                ]
            )
        if any(result.targets for result in group):
            cells = ["H100 target", *("; ".join(_verdicts(result)) for result in group)]
            rows = [[*row, cell] for row, cell in zip(rows, cells, strict=True)]
        lines += ["", f"### {operator}", "", *_align(rows), ""]
        lines += [
            f"- Over {peer}, {s['cases']} of {len(group)}: "
            f"geometric mean {s['geometric_mean']:.2f}x, "
            f"worst {s['worst']:.2f}x (`{s['worst_case']}`)"
            for peer, s in _summarise(group).items()
        ]
    return "\n".join(lines)


def _microseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    value = seconds * 1e6
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def _align(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    for name, *figures in [rows[0], rule, *rows[1:]]:
        cells = [name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]
        yield f"| {' | '.join(cells)} |"
