"""One greedy stream of prose, after a prompt of each depth. Our drafting is off."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from apollia_core.bench import contest
from apollia_core.bench.peers import llama_bench
from apollia_core.bench.peers.llama_server import PROSE_SWEEP
from apollia_core.bench.report.results import OURS, Metric, Report, Sample
from apollia_core.bench.running.systems import (
    FIRST_TOKEN,
    GENERATED,
    PROMPT_TOKENS,
    Ours,
    Outcome,
    Session,
    Setup,
    System,
    measure,
)
from apollia_core.bench.workloads.prose import STORIES, logbook, timed_reply
from apollia_core.types import Optimisations

OPTIONS = [
    click.Option(
        ["--depth", "depths"],
        type=click.IntRange(0),
        multiple=True,
        help="Tokens of context. Repeat for several.  [default: 0, 1024, 4096; not 4096 with --quick]",
    ),
    click.Option(["--tokens"], type=click.IntRange(8), default=64, show_default=True, help="Of each reply."),
    *contest.PEER_OPTIONS,
]

RATE = Metric("decode", "tokens/s", "higher")

_OURS = Ours(optimisations=Optimisations(drafting=False))


def run(report: Report, depths: Sequence[int], tokens: int, **peer_options: Any) -> None:
    choice = contest.PeerChoice(**peer_options)
    peers = choice.select(report, PROSE_SWEEP, 1)
    setup = Setup.of(report.settings)
    for depth in depths or ([0, 1024] if report.settings.quick else [0, 1024, 4096]):
        case, repeats = f"depth {depth}", report.settings.repeats
        # A deep prompt is too slow to evaluate for every repeat, so its repeats share a process.
        rounds, replies = (1, repeats) if depth else (repeats, 1)
        workload = partial(_replies, logbook(setup.model, depth), tokens, replies)
        for _ in range(rounds):
            ours = measure(_OURS, setup, workload)
            _record(report, case, _OURS, ours)
            peer_setup = contest.sized_like(ours, setup, report)
            if depth == 0 and choice.wants(report, llama_bench.NAME):
                bare = partial(_bare_decode, report, choice, setup, tokens)
                report.interleave(case, {llama_bench.NAME: bare}, repeats=1)
            for peer in peers:
                if outcome := contest.attempt(report, peer.name, measure, peer, peer_setup, workload):
                    _record(report, case, peer, outcome)
        if ratio := report.ratio(case, RATE, llama_bench.NAME):
            report.note(f"{case}: {OURS} decodes at {ratio:.2f}x the rate of {llama_bench.NAME}")


def _bare_decode(report: Report, choice: contest.PeerChoice, setup: Setup, tokens: int) -> Sample:
    return {RATE: llama_bench.decode_rate(report, choice.llama_server, setup, tokens)}


def _record(report: Report, case: str, system: System, outcome: Outcome) -> None:
    for sample in (outcome.sample, *outcome.repeats):
        report.add(case, system.name, sample)


async def _replies(context: str, tokens: int, count: int, session: Session) -> Outcome:
    first, *others = [
        await timed_reply(session.runtime.llm, context, STORIES[0], temperature=0, max_tokens=tokens)
        for _ in range(count)
    ]
    sample = {
        RATE: first.rate,
        FIRST_TOKEN: first.first - first.start,
        PROMPT_TOKENS: first.usage.prompt_tokens,
        GENERATED: first.usage.completion_tokens,
    }
    return Outcome(
        sample,
        repeats=[{RATE: other.rate} for other in others],
        request_tokens=first.usage.prompt_tokens + tokens,
    )
