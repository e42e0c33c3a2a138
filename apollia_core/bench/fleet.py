"""Many requests over two tool sets, each a prompt of about 1,000 tokens answered by one constrained call.

"Cold" is the first half of the requests on a fresh engine, and "warm" the second.
"""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import anyio
import click

from apollia_core.bench import contest
from apollia_core.bench.peers.llama_server import CONCURRENT_SWEEP, SERIAL_SWEEP
from apollia_core.bench.suite import Metric, Report
from apollia_core.bench.systems import Outcome, Session, Setup, System, count_tokens, measure
from apollia_core.bench.tasks import TASKS, Task
from apollia_core.llm.proxy import LlmProxy
from apollia_core.types import LlmResponse

OPTIONS = [
    click.Option(
        ["--in-flight"],
        type=click.IntRange(1),
        multiple=True,
        help="Requests at once. Repeat for several.  [default: 8 and 1; 8 with --quick]",
    ),
    click.Option(
        ["--requests"],
        type=click.IntRange(1, len(TASKS) // 2),
        help="Requests in each phase.  [default: 16; 8 with --quick]",
    ),
    *contest.PEER_OPTIONS,
    *contest.SWEEP_OPTIONS,
]

COLD = Metric("cold", "s", "lower")
WARM = Metric("warm", "s", "lower")
LATENCY = Metric("warm reply", "s")
RIGHT = Metric("right calls")

_MAX_TOKENS = 128


def run(
    report: Report,
    in_flight: Sequence[int],
    requests: int | None,
    finalists: int,
    abandon: bool,
    bare_calls: bool,
    **peer_options: Any,
) -> None:
    quick = report.settings.quick
    count = requests or (8 if quick else 16)
    for width in in_flight or ([8] if quick else [8, 1]):
        sweep = CONCURRENT_SWEEP if width > 1 else SERIAL_SWEEP
        contest.hold(
            report,
            f"{count} + {count} requests, {width} in flight",
            dataclasses.replace(Setup.of(report.settings, width), bare_calls=bare_calls),
            contest.PeerChoice(**peer_options).select(report, sweep, width),
            partial(_measure, count),
            phases=(COLD, WARM),
            finalists=finalists,
            abandon=abandon,
        )


def _measure(count: int, system: System, setup: Setup, limit: float | None) -> Outcome:
    return measure(system, setup, partial(_cold_then_warm, count, setup.in_flight, limit))


async def _cold_then_warm(count: int, in_flight: int, limit: float | None, session: Session) -> Outcome:
    llm, tasks = session.runtime.llm, TASKS[: 2 * count]
    start = time.perf_counter()
    cold = await answer(llm, tasks[:count], in_flight)
    middle = time.perf_counter()
    with anyio.move_on_after(limit) as deadline:
        warm = await answer(llm, tasks[count:], in_flight)
    end = time.perf_counter()
    if deadline.cancelled_caught:
        return Outcome({COLD: middle - start}, abandoned=True)

    responses = cold + warm
    sample = {
        COLD: middle - start,
        WARM: end - middle,
        LATENCY: statistics.median(response.latency_ms for response in warm) / 1000,
        **await count_tokens(session, responses),
    }
    sample[RIGHT] = sum(
        task.is_answered_by(call)
        for task, response in zip(tasks, responses, strict=True)
        for call in response.tool_calls
    )
    return Outcome(
        sample,
        answers=[[(call.name, call.arguments) for call in response.tool_calls] for response in responses],
        request_tokens=max(response.usage.prompt_tokens for response in responses) + _MAX_TOKENS,
    )


async def answer(llm: LlmProxy, tasks: Sequence[Task], in_flight: int) -> list[LlmResponse]:
    """One greedy call for each task, starting the next as soon as one ends."""
    pending = enumerate(tasks)
    responses: dict[int, LlmResponse] = {}

    async def work() -> None:
        for index, task in pending:
            responses[index] = await llm.complete(
                task.messages,
                tools=task.toolset.tools,
                tool_choice="required",
                parallel_tool_calls=False,
                temperature=0,
                max_tokens=_MAX_TOKENS,
            )

    async with anyio.create_task_group() as workers:
        for _ in range(in_flight):
            workers.start_soon(work)
    return [responses[index] for index in range(len(tasks))]
