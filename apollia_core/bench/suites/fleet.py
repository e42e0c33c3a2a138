"""Many requests over two tool sets, each a prompt of about 1,000 tokens answered by one constrained call.

"Cold" is the first half of the requests on a fresh engine, and "warm" the second.
"""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import anyio
import click

from apollia_core.bench import contest
from apollia_core.bench.peers.llama_server import CONCURRENT_SWEEP, SERIAL_SWEEP
from apollia_core.bench.report.results import OURS, Metric, Report, Sample
from apollia_core.bench.running.served import Served
from apollia_core.bench.running.systems import Ours, Outcome, Session, Setup, System, count_tokens, measure
from apollia_core.bench.workloads.fleet_tasks import TASKS, Task
from apollia_core.llm.blocking import BlockingLlm
from apollia_core.llm.proxy import LlmProxy
from apollia_core.llm.request import Options
from apollia_core.types import LlmResponse, Optimisations

INTERFACES: dict[str, System] = {
    "async": Ours(),
    "blocking": Ours(f"{OURS}, blocking"),
    "http": Served(),
    "responses": Served(f"{OURS}, responses", "responses"),
    "messages": Served(f"{OURS}, messages", "messages"),
}
WITHOUT_KERNELS = Ours(f"{OURS}, kernels off", Optimisations(kernels=False))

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
    click.Option(
        ["--interface", "interfaces"],
        type=click.Choice(list(INTERFACES)),
        multiple=True,
        help="Compare our own interfaces, in turn, and no peer. Repeat for several.",
    ),
    click.Option(
        ["--without-kernels"], is_flag=True, help="Also run ours on llama.cpp's kernels, as a GPU does."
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
    interfaces: Sequence[str],
    without_kernels: bool,
    finalists: int,
    abandon: bool,
    bare_calls: bool,
    **peer_options: Any,
) -> None:
    quick = report.settings.quick
    count = requests or (8 if quick else 16)
    for width in in_flight or ([8] if quick or interfaces else [8, 1]):
        case, setup = f"{count} + {count} requests, {width} in flight", Setup.of(report.settings, width)
        if interfaces:
            _compare_interfaces(report, case, setup, count, interfaces)
            continue
        sweep = CONCURRENT_SWEEP if width > 1 else SERIAL_SWEEP
        contest.hold(
            report,
            case,
            dataclasses.replace(setup, bare_calls=bare_calls),
            contest.PeerChoice(**peer_options).select(report, sweep, width),
            partial(_measure, count),
            phases=(COLD, WARM),
            finalists=finalists,
            abandon=abandon,
        )
        for _ in range(report.settings.repeats if without_kernels else 0):
            report.add(case, WITHOUT_KERNELS.name, _measure(count, WITHOUT_KERNELS, setup, None).sample)


def _compare_interfaces(report: Report, case: str, setup: Setup, count: int, names: Sequence[str]) -> None:
    systems = [INTERFACES[name] for name in dict.fromkeys(["async", *names])]
    answers: list[Any] = []

    def sample(system: System) -> Sample:
        outcome = _measure(count, system, setup, None)
        answers[:] = answers or outcome.answers
        same = sum(a == b for a, b in zip(answers, outcome.answers, strict=True))
        return outcome.sample | {contest.SAME_ANSWERS: same}

    report.interleave(case, {system.name: partial(sample, system) for system in systems})
    for system in systems[1:]:
        cold, warm = (report.ratio(case, phase, OURS, system.name) for phase in (COLD, WARM))
        if cold and warm:
            report.note(f"{case}, {system.name}: {cold:.3f} of the async API's speed cold, {warm:.3f} warm")


def _measure(count: int, system: System, setup: Setup, limit: float | None) -> Outcome:
    from_threads = system is INTERFACES["blocking"]
    return measure(system, setup, partial(_cold_then_warm, count, setup.in_flight, limit, from_threads))


async def _cold_then_warm(
    count: int, in_flight: int, limit: float | None, from_threads: bool, session: Session
) -> Outcome:
    runtime, tasks = session.runtime, TASKS[: 2 * count]
    ask = partial(_answer_from_threads, runtime.blocking) if from_threads else partial(answer, runtime.llm)
    await session.prefilled()  # A client imports most of itself on its first request.
    start = time.perf_counter()
    cold = await ask(tasks[:count], in_flight)
    middle = time.perf_counter()
    with anyio.move_on_after(limit) as deadline:
        warm = await ask(tasks[count:], in_flight)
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
            responses[index] = await llm.complete(task.messages, **_options(task))

    async with anyio.create_task_group() as workers:
        for _ in range(in_flight):
            workers.start_soon(work)
    return [responses[index] for index in range(len(tasks))]


async def _answer_from_threads(llm: BlockingLlm, tasks: Sequence[Task], in_flight: int) -> list[LlmResponse]:
    """`answer`, with a thread for each request in flight. It blocks a loop that has nothing else to do."""
    with ThreadPoolExecutor(in_flight) as threads:
        return list(threads.map(lambda task: llm.complete(task.messages, **_options(task)), tasks))


def _options(task: Task) -> Options:
    return Options(
        tools=task.toolset.tools,
        tool_choice="required",
        parallel_tool_calls=False,
        temperature=0,
        max_tokens=_MAX_TOKENS,
    )
