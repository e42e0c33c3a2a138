"""The command line."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import click
from rich.console import Console

from apollia_core.bench.report import record, tables
from apollia_core.bench.report.results import Report, Settings, Skipped
from apollia_core.errors import ApolliaError

SUITES = {
    "fleet": "Many tool calls over two tool sets.",
    "agents": "Concurrent multi-step react loops.",
    "tasks": "Multi-step tasks solved, and the time for each.",
    "decode": "One stream of prose at several depths.",
    "kernels": "Bare forward passes in each weight format, against llama-bench.",
    "neighbours": "Short requests beside slow or malformed ones.",
    "restart": "The first token after a restart, with the prefix cache on disk.",
    "images": "Questions about a picture, beside llama-server.",
    "gpu": "64 sampled streams, for a GPU.",
    "stream": "TokenStream against anyio's memory stream.",
    "accuracy": "Tool calls on the Berkeley Function Calling Leaderboard's cases.",
    "fidelity": "Whether grammars leave valid replies as the model wrote them.",
    "extraction": "schema= on messy invoices and letters.",
    "parser": "The streaming tool-call parser.",
    "index": "The vector index.",
    "embed": "Embedding throughput.",
    "memory": "The memory store.",
    "retrieval": "How often a search of the memory store finds the right text.",
    "loop": "The agent loop's own cost.",
    "backends": "Our overhead on a remote backend, against its bare SDK.",
    "width": "Each public feature through each interface.",
}
REDUCED_PASS = ("fleet", "agents", "decode", "restart", "stream", "parser")

_DEFAULTS = Settings()
_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)
_INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
_SHARED = [
    click.Option(["--model"], help=f"The chat model's reference.  [default: {_DEFAULTS.model}]"),
    click.Option(
        ["--repeats"],
        type=click.IntRange(1),
        help=f"Runs of each system.  [default: {_DEFAULTS.repeats}; 1 with --quick]",
    ),
    click.Option(["--threads"], type=click.IntRange(1), help="For every system.  [default: the engine's]"),
    click.Option(["--peers"], is_flag=True, help="Also run the peers that are installed."),
    click.Option(["--quick"], is_flag=True, help="Run a reduced workload."),
    click.Option(["--json"], type=_OUTPUT, help="Save every value here, as it arrives."),
    click.Option(["--plot"], type=_OUTPUT, help="Draw a chart here (.svg, .png or .pdf)."),
    click.Option(["--compare"], type=_INPUT, help="Show the change since a run saved with --json."),
]


class _Suites(click.Group):
    """Imports a suite only when it is run, since each has its own dependencies."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUITES)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Suites"):
            formatter.write_dl(list(SUITES.items()))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in SUITES:
            return None
        suite = _import(cmd_name)

        def run(**options: Any) -> None:
            # A shared option counts on either side of the suite's name.
            shared = {name: options.pop(name) or value for name, value in ctx.params.items()}
            _run({cmd_name: options}, **shared)

        params = [*getattr(suite, "OPTIONS", ()), *_SHARED]
        return click.Command(cmd_name, callback=run, params=params, help=suite.__doc__)


@click.group(cls=_Suites, invoke_without_command=True, params=[*_SHARED], subcommand_metavar="[SUITE] ...")
@click.pass_context
def main(ctx: click.Context, /, **shared: Any) -> None:
    """Measure apollia_core, alone or beside its peers. With no suite, run a reduced pass of the main ones."""
    if ctx.invoked_subcommand is None:
        shared["quick"] = True
        _run({name: _default_options(name) for name in REDUCED_PASS}, is_overview=True, **shared)


def _import(name: str) -> ModuleType:
    return importlib.import_module(f"apollia_core.bench.suites.{name}")


def _default_options(name: str) -> dict[str, Any]:
    command = click.Command(name, params=list(getattr(_import(name), "OPTIONS", ())))
    return command.make_context(name, []).params


def _run(
    suites: Mapping[str, Mapping[str, Any]],
    *,
    model: str | None,
    repeats: int | None,
    threads: int | None,
    peers: bool,
    quick: bool,
    json: Path | None,
    plot: Path | None,
    compare: Path | None,
    is_overview: bool = False,
) -> None:
    # What can be wrong with the files is found now, not after an hour of measuring.
    for path in (json, plot):
        if path and not path.parent.is_dir():
            raise click.UsageError(f"the folder of {path} does not exist")
    if plot and plot.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise click.UsageError(f"--plot takes a .svg, .png or .pdf file, not {plot}")
    try:
        earlier = record.load(compare) if compare else None
    except ValueError as error:
        raise click.UsageError(str(error)) from error

    repeats = repeats or (1 if quick else _DEFAULTS.repeats)
    settings = Settings(model or _DEFAULTS.model, repeats, threads, peers, quick)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 240
    machine = record.describe_machine()
    if is_overview:
        console.print(f"{machine['processor']}, {machine['cores']} cores; {settings.model}")
    else:
        console.print("; ".join(f"{name}: {value}" for name, value in machine.items()))
        console.print(f"Runs: {repeats}. Figures are medians, with the lowest and highest in brackets.\n")
    reports: list[Report] = []

    def on_progress(line: str) -> None:
        if not is_overview:
            click.secho(line, err=True, dim=True)
        if json:
            record.save(json, reports)

    try:
        for number, (name, options) in enumerate(suites.items(), 1):
            if is_overview:  # No spinner: its thread would disturb what is timed.
                click.secho(f"[{number}/{len(suites)}] {SUITES[name]}", err=True, dim=True)
            reports.append(report := Report(name, settings, on_progress))
            try:
                _import(name).run(report, **options)
            except Skipped as reason:
                report.skip(name, str(reason))
    except ApolliaError as error:
        raise click.ClickException(str(error)) from error
    finally:  # An interrupted run still shows what it measured.
        if is_overview:
            tables.show_overview(console, reports)
        for report in reports:
            if not is_overview:
                console.print()
                tables.show(console, report)
            if earlier is not None:
                tables.show_changes(console, report, earlier)
        if plot:
            from apollia_core.bench.report.plot import plot as draw

            draw(plot, reports)
