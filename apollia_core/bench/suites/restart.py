"""The first token of a new process that finds its prompt's prefix on disk, against one that does not."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path

import click

from apollia_core.bench.report.results import OURS, Metric, Report
from apollia_core.bench.running.systems import (
    FIRST_TOKEN,
    PREFILLED,
    PROMPT_TOKENS,
    Ours,
    Outcome,
    Session,
    Setup,
    measure,
)
from apollia_core.bench.workloads.prose import STORIES, logbook, timed_reply

OPTIONS = [
    click.Option(
        ["--prefix"], type=click.IntRange(1), help="Its tokens.  [default: 2048; 1024 with --quick]"
    ),
]

COLD_START = "our own cold start"
ON_DISK = Metric("cache on disk", "MiB")


def run(report: Report, prefix: int | None) -> None:
    tokens = prefix or (1024 if report.settings.quick else 2048)
    setup = Setup.of(report.settings)
    context = logbook(setup.model, tokens)
    for _ in range(report.settings.repeats):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            # The two requests differ, so only the prefix can come from the disk.
            for system, request in ((COLD_START, STORIES[0]), (OURS, "Who was on board?")):
                size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
                outcome = measure(
                    Ours(prefix_cache_dir=folder), setup, partial(first_token, context, request)
                )
                report.add(f"prefix of {tokens} tokens", system, outcome.sample | {ON_DISK: size / 2**20})
    report.note(
        "Timed from the request, once the model is loaded. The operating system's file cache is warm."
    )


async def first_token(context: str, request: str, session: Session) -> Outcome:
    timing = await timed_reply(session.runtime.llm, context, request, temperature=0, max_tokens=4)
    return Outcome(
        {
            FIRST_TOKEN: timing.first - timing.start,
            PROMPT_TOKENS: timing.usage.prompt_tokens,
            PREFILLED: session.runtime.stats().prefilled_tokens,
        }
    )
