"""Many sampled streams at once: short unshared prompts, and then the same after a shared prefix.

Meant for a libllama and a llama-server that were built for a GPU. A peer that is a server is read by
several client processes, so that no one Python client holds it back.
"""

from __future__ import annotations

import multiprocessing
import statistics
import threading
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import anyio
import click

from apollia_core.bench import contest
from apollia_core.bench.peers.llama_server import gpu_sweep
from apollia_core.bench.report.results import Metric, Report
from apollia_core.bench.running.systems import (
    FIRST_TOKEN,
    GENERATED,
    Outcome,
    Session,
    Setup,
    System,
    run_client,
)
from apollia_core.bench.workloads.prose import STORIES, Timing, logbook, timed_reply
from apollia_core.libllama.library import api, start

OPTIONS = [
    click.Option(["--streams"], type=click.IntRange(1, len(STORIES)), default=64, show_default=True),
    click.Option(["--tokens"], type=click.IntRange(1), default=128, show_default=True, help="Of each reply."),
    click.Option(
        ["--prefix"], type=click.IntRange(1), default=1024, show_default=True, help="Shared tokens."
    ),
    click.Option(["--clients"], type=click.IntRange(1), default=8, show_default=True, help="For a server."),
    *contest.PEER_OPTIONS,
]

RATE = Metric("throughput", "tokens/s", "higher")


def run(report: Report, streams: int, tokens: int, prefix: int, clients: int, **peer_options: Any) -> None:
    start()
    if not api.llama_supports_gpu_offload():
        report.note("libllama has no GPU: these figures are the CPU's.")
    setup = Setup.of(report.settings, streams)
    peers = contest.PeerChoice(**peer_options).select(report, gpu_sweep(streams), streams)
    for case, context in (("unshared", ""), (f"{prefix} tokens shared", logbook(setup.model, prefix))):
        measure = partial(_measure, context, tokens, clients)
        contest.hold(report, f"{streams} streams, {case}", setup, peers, measure, phases=[RATE])


def _measure(
    context: str, tokens: int, clients: int, system: System, setup: Setup, _: float | None
) -> Outcome:
    spawn = multiprocessing.get_context("spawn")
    requests = STORIES[: setup.in_flight]
    with system.start(setup) as running, spawn.Manager() as manager:
        count = min(clients, len(requests)) if running.server else 1
        ready = manager.Barrier(count, timeout=600)
        shares = [partial(_streams, context, requests[i::count], tokens, ready) for i in range(count)]
        with ProcessPoolExecutor(count, mp_context=spawn) as pool:
            outcomes = list(pool.map(partial(run_client, running), shares))
    timings: list[Timing] = [timing for outcome in outcomes for timing in outcome.answers]
    generated = sum(timing.usage.completion_tokens for timing in timings)
    sample = {
        RATE: generated / (max(timing.last for timing in timings) - min(timing.start for timing in timings)),
        FIRST_TOKEN: statistics.median(timing.first - timing.start for timing in timings),
        GENERATED: generated,
    }
    longest = max(timing.usage.prompt_tokens for timing in timings)
    return Outcome(sample, request_tokens=longest + tokens, stats=outcomes[0].stats)


async def _streams(
    context: str, requests: Sequence[str], tokens: int, ready: threading.Barrier, session: Session
) -> Outcome:
    llm, outcome = session.runtime.llm, Outcome()

    async def read(request: str) -> None:
        outcome.answers.append(
            await timed_reply(
                llm, context, request, temperature=0.7, top_k=40, top_p=0.95, min_p=0.05, max_tokens=tokens
            )
        )

    try:  # A GPU's first request pays for loading its kernels.
        await timed_reply(llm, "", "Hello.", temperature=0, max_tokens=4)
    finally:
        ready.wait()
    async with anyio.create_task_group() as readers:
        for request in requests:
            readers.start_soon(read, request)
    return outcome
