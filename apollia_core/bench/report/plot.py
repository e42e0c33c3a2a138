"""Results as a bar chart: one panel for each case and headline metric."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from apollia_core.bench.report.results import OURS, Report, Result, figure

_METRICS_PER_CASE = 2  # A suite reports what matters most first.
_BARS = 8


def plot(path: Path, reports: Sequence[Report]) -> None:
    panels = [(report.suite, results) for report in reports for results in _panels(report)]
    if not panels:
        return
    heights = [len(results) + 2 for _, results in panels]
    chart = Figure(figsize=(10, 0.3 * sum(heights) + 0.3), layout="constrained")
    grid = chart.add_gridspec(len(panels), height_ratios=heights)
    for row, (suite, results) in enumerate(panels):
        axes, metric = chart.add_subplot(grid[row]), results[0].metric
        bars = axes.barh(
            [r.system for r in results],
            [r.median for r in results],
            xerr=[[r.median - min(r.values) for r in results], [max(r.values) - r.median for r in results]],
            color=["#2563eb" if r.system.startswith(OURS) else "#9ca3af" for r in results],
        )
        axes.bar_label(bars, [f"{figure(r.median)} {metric.unit}" for r in results], padding=4)
        axes.set_title(f"{suite}, {results[0].case}: {metric.name} ({metric.better} is better)", loc="left")
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    chart.savefig(path)


def _panels(report: Report) -> list[list[Result]]:
    panels = []
    for case in dict.fromkeys(result.case for result in report.results):
        ranked = [result for result in report.results if result.case == case and result.metric.better]
        for metric in list(dict.fromkeys(result.metric for result in ranked))[:_METRICS_PER_CASE]:
            results = [result for result in ranked if result.metric == metric]
            results.sort(key=lambda result: result.median, reverse=metric.better == "higher")
            panels.append([r for rank, r in enumerate(results) if rank < _BARS or r.system.startswith(OURS)])
    return panels
