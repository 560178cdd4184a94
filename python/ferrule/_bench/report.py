"""Benchmark results as data and as a table."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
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
    route: str = ""  # "autograd" or "compiled", unless the calls are direct.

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


def as_json(setting: dict[str, str], results: Sequence[Result]) -> str:
    data = {
        "setting": setting,
        "results": [
            asdict(result) | {"speedup": result.speedup, "share_of_limit": result.share_of_limit}
            for result in results
        ],
        "summary": {operator: _summarise(group) for operator, group in by_operator(results)},
    }
    return json.dumps(data, indent=1)


def as_table(setting: dict[str, str], results: Sequence[Result]) -> str:
    """Return Markdown that also reads well in a terminal."""
    lines = [_heading(setting)]
    for operator, group in by_operator(results):
        ours = list(group[0].ferrule)
        peers = list(dict.fromkeys(peer for result in group for peer in result.peers))
        rows = [
            ["µs a call", *(f"Ferrule, {k}" for k in ours), *peers, "limit", "speed-up", "of limit"]
        ]
        for result in group:
            times = [*result.ferrule.values(), *map(result.peers.get, peers), result.limit]
            rows.append([result.case, *map(_microseconds, times), *_ratios(result)])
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


def worst_first(setting: dict[str, str], results: Sequence[Result]) -> str:
    """Return a sweep's cases from the worst speed-up up, and each operator's geometric means."""
    rows = [["Case", "route", "µs", "fastest peer", "its µs", "speed-up", "of limit"]]
    for result in sorted(results, key=lambda result: result.speedup or math.inf):
        peer = min(result.peers, key=result.peers.__getitem__, default="")
        name = f"{result.operator} {result.case.removeprefix(result.operator + ' ')}"
        ours, theirs = map(_microseconds, (result.seconds, result.peers.get(peer)))
        rows.append([name, result.route or "direct", ours, peer, theirs, *_ratios(result)])

    def mean(group: Iterable[Result]) -> str:
        ratios = [result.speedup for result in group if result.speedup]
        return f"{geometric_mean(ratios):.2f}x" if ratios else ""

    routes = ("", "autograd", "compiled")
    means = [["Geometric mean", "direct", *routes[1:], "all"]]
    for operator, group in by_operator(results):
        by_route = (mean(r for r in group if r.route == route) for route in routes)
        means.append([operator, *by_route, mean(group)])
    return "\n".join([_heading(setting), "", *_align(rows), "", *_align(means)])


def _heading(setting: dict[str, str]) -> str:
    return "; ".join(f"{name}: {value}" for name, value in setting.items())


def _ratios(result: Result) -> list[str]:
    return [
        "" if result.speedup is None else f"{result.speedup:.2f}x",
        "" if result.share_of_limit is None else f"{result.share_of_limit:.0%}",
    ]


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
