"""Benchmark results as a chart: a row for each operator, with a dot for each case."""

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from ferrule._bench.report import Result, by_operator


def draw(setting: dict[str, str], results: Sequence[Result], path: Path) -> None:
    # With no peer to compare with, the limit is the baseline.
    has_peers = any(result.peers for result in results)
    groups = list(by_operator(results))
    figure = Figure(figsize=(8, 1.1 + 0.19 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for row, (_, group) in enumerate(groups):
        ratios = [x for r in group if (x := r.speedup if has_peers else r.share_of_limit)]
        if not ratios:
            continue
        colours = ["#c0504d" if has_peers and ratio < 1 else "#2a6f97" for ratio in ratios]
        axes.scatter(ratios, [row] * len(ratios), 18, colours, alpha=0.6, linewidths=0)
        axes.scatter(geometric_mean(ratios), row, 90, "black", marker="|")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(groups)), [operator for operator, _ in groups])
    axes.set_ylim(len(groups) - 0.4, -0.6)
    axes.tick_params(labelsize=8)
    axes.grid(axis="x", alpha=0.3)
    baseline = "each case's fastest peer" if has_peers else "the limit"
    axes.set_xlabel(f"Speed relative to {baseline}. A bar is the geometric mean.", fontsize=9)
    threads = (
        f", {setting['SIMD target']}, {setting['threads']} threads" if "threads" in setting else ""
    )
    axes.set_title(f"Ferrule on {setting['processor']}{threads}", fontsize=10)
    figure.savefig(path, dpi=110)
