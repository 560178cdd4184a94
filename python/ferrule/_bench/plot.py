"""Benchmark results as a chart: a bar for each case, and a mark at its limit."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from ferrule._bench.report import Result, by_operator


def draw(setting: dict[str, str], results: Sequence[Result], path: Path) -> None:
    groups = list(by_operator(results))
    heights = [len(group) + 4 for _, group in groups]
    figure = Figure(figsize=(10, 1 + 0.17 * sum(heights)), layout="constrained")
    figure.suptitle(
        f"Ferrule on {setting['processor']}"
        + (
            f", {setting['SIMD target']}, {setting['threads']} threads"
            if "threads" in setting
            else ""
        )
    )
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (operator, group) in zip(panels, groups, strict=True):
        # With no peer to compare with, the limit is the baseline.
        has_peers = all(result.peers for result in group)
        ratios = [(r.speedup if has_peers else r.share_of_limit) or 0 for r in group]
        colours = ["#c0504d" if has_peers and ratio < 1 else "#2a6f97" for ratio in ratios]
        bars = panel.barh([result.case for result in group], ratios, color=colours)
        panel.bar_label(bars, fmt="%.1fx", padding=2, fontsize=7)
        limits = [
            (x / r.share_of_limit, r.case)
            for x, r in zip(ratios, group, strict=True)
            if r.share_of_limit
        ]
        if has_peers and limits:
            panel.scatter(*zip(*limits, strict=True), marker="|", color="#e09f3e", label="limit")
            panel.legend(loc="lower right", fontsize=7)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_xlim(0, 1.25 * max(1, *ratios))
        panel.set_ylim(len(group) - 0.4, -0.6)
        panel.tick_params(labelsize=7)
        baseline = "the fastest peer" if has_peers else "the limit"
        panel.set_title(f"{operator}: speed relative to {baseline}", loc="left", fontsize=10)
    figure.savefig(path, dpi=110)
