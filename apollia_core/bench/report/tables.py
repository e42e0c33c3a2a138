"""Results on the terminal."""

from __future__ import annotations

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from apollia_core.bench.report.results import OURS, Metric, Report, Result, figure


def show(console: Console, report: Report) -> None:
    for case in dict.fromkeys(result.case for result in report.results):
        results = [result for result in report.results if result.case == case]
        metrics = list(dict.fromkeys(result.metric for result in results))
        console.print(_case_table(report, results, metrics))
        for metric in metrics:
            peer = report.best_peer(case, metric)
            if peer and (ratio := report.ratio(case, metric, peer.system)):
                console.print(f"  {metric.name}: {OURS} is {ratio:.2f}x the best other, {peer.system}")
        console.print()
    for system, reason in report.skipped.items():
        console.print(f"  Skipped {system}: {reason}")
    for note in report.notes:
        console.print(f"  {note}")


def show_overview(console: Console, reports: Sequence[Report]) -> None:
    """The first case of each suite, on one screen."""
    table = _table("", "suite", "measure", "ours", "times the best other")
    for report in reports:
        first = [result for result in report.results if result.case == report.results[0].case]
        ours = [result for result in first if result.system.startswith(OURS) and result.metric.better]
        for index, result in enumerate(ours[:2]):  # A suite reports what matters most first.
            peer = report.best_peer(result.case, result.metric)
            ratio = peer and result.metric.advantage(result.median, peer.median)
            table.add_row(
                "" if index else report.suite,
                result.metric.name + result.system.removeprefix(OURS),
                f"{_cell(result)} {result.metric.unit}",
                f"{ratio:.1f}x {peer.system}" if peer and ratio else "",
            )
    console.print(table)
    if skipped := {system for report in reports for system in report.skipped}:
        console.print(f"Skipped: {', '.join(sorted(skipped))}.")
    console.print("Name a suite for all its figures. --peers adds llama-server and others.")


def show_changes(console: Console, report: Report, earlier: Sequence[Report]) -> None:
    table = _table(f"{report.suite}: against the earlier run", "case", "system", "metric", "was", "now", "")
    for old in (old for old in earlier if old.suite == report.suite):
        if (old.settings.model, old.settings.quick) != (report.settings.model, report.settings.quick):
            table.caption = f"The workloads differ: the earlier run had {old.settings}."
        for now in report.results:
            if before := old.find(now.case, now.system, now.metric):
                table.add_row(
                    now.case,
                    now.system,
                    _heading(now.metric),
                    _cell(before),
                    _cell(now),
                    _change(before, now),
                )
    console.print(table if table.row_count else f"{report.suite}: nothing in common with the earlier run")


def _change(before: Result, now: Result) -> str:
    gain = now.metric.advantage(now.median, before.median)
    if gain is None:
        return ""
    if min(now.values) <= max(before.values) and min(before.values) <= max(now.values):
        return "within the spread"
    return f"{gain:.2f}x better" if gain > 1 else f"{1 / gain:.2f}x worse"


def _case_table(report: Report, results: Sequence[Result], metrics: Sequence[Metric]) -> Table:
    case = results[0].case
    systems = list(dict.fromkeys(result.system for result in results))

    def cell(system: str, metric: Metric) -> str:
        result = report.find(case, system, metric)
        return _cell(result) if result else ""

    title = f"{report.suite}: {case}"
    if len(systems) <= 3 and len(metrics) > len(systems):  # The long side goes down the page.
        table = _table(title, "", *systems)
        for metric in metrics:
            table.add_row(_heading(metric), *(cell(system, metric) for system in systems))
    else:
        table = _table(title, "", *map(_heading, metrics))
        for system in systems:
            table.add_row(system, *(cell(system, metric) for metric in metrics))
    return table


def _table(title: str, *headings: str) -> Table:
    table = Table(
        title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, min_width=len(title)
    )
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def _heading(metric: Metric) -> str:
    return f"{metric.name}, {metric.unit}" if metric.unit else metric.name


def _cell(result: Result) -> str:
    low, high = figure(min(result.values)), figure(max(result.values))
    return figure(result.median) + (f" ({low}–{high})" if low != high else "")
