"""Concurrent `react` loops. Each makes a fixed number of calls, reads their results and answers in prose."""

from __future__ import annotations

import dataclasses
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Unpack

import anyio
import click

from apollia_core.bench import contest
from apollia_core.bench.peers.llama_server import CONCURRENT_SWEEP
from apollia_core.bench.report.results import Metric, Report
from apollia_core.bench.running.systems import Outcome, Session, Setup, System, count_tokens, measure
from apollia_core.bench.workloads.fleet_tasks import TASKS, Task
from apollia_core.errors import IncompleteOutput
from apollia_core.harness import react, tool
from apollia_core.llm.proxy import LlmProxy, Messages
from apollia_core.llm.request import Options
from apollia_core.llm.stream import LlmStream
from apollia_core.runtime import Runtime
from apollia_core.types import LlmResponse

OPTIONS = [
    click.Option(["--agents"], type=click.IntRange(1, 8), help="At once.  [default: 8; 4 with --quick]"),
    click.Option(["--calls"], type=click.IntRange(1, 4), help="Of each agent.  [default: 3; 2 with --quick]"),
    *contest.PEER_OPTIONS,
    *contest.SWEEP_OPTIONS,
]

TOTAL = Metric("all agents done", "s", "lower")
STEPS = Metric("steps")

_CALL_TOKENS = 128
_ANSWER_TOKENS = 48
_NOTES = (
    "Applied straight away, and a confirmation was sent.",
    "Queued behind two earlier jobs; it should start shortly.",
    "Accepted, but a supervisor will review it tomorrow.",
    "Done. Nothing similar was found in the past week.",
    "The first attempt timed out and the second went through.",
    "Recorded. It can still be undone for the next hour.",
)


def run(
    report: Report,
    agents: int | None,
    calls: int | None,
    finalists: int,
    abandon: bool,
    bare_calls: bool,
    **peer_options: Any,
) -> None:
    agents = agents or (4 if report.settings.quick else 8)
    calls = calls or (2 if report.settings.quick else 3)
    contest.hold(
        report,
        f"{agents} agents, {calls} calls and an answer each",
        dataclasses.replace(Setup.of(report.settings, agents), bare_calls=bare_calls),
        contest.PeerChoice(**peer_options).select(report, CONCURRENT_SWEEP, agents),
        partial(_measure, calls),
        phases=[TOTAL],
        finalists=finalists,
        abandon=abandon,
    )


def _measure(calls: int, system: System, setup: Setup, limit: float | None) -> Outcome:
    return measure(system, setup, partial(_all_agents, setup.in_flight, calls, limit))


async def _all_agents(agents: int, calls: int, limit: float | None, session: Session) -> Outcome:
    steps: dict[int, list[LlmResponse]] = {}

    async def one(agent: int) -> None:
        steps[agent] = await run_agent(session.runtime, TASKS[agent::8][:calls])  # All of one tool set.

    start = time.perf_counter()
    with anyio.move_on_after(limit) as deadline:
        async with anyio.create_task_group() as loops:
            for agent in range(agents):
                loops.start_soon(one, agent)
    elapsed = time.perf_counter() - start
    if deadline.cancelled_caught:
        return Outcome(abandoned=True)

    responses = [response for agent in range(agents) for response in steps[agent]]
    longest = max(response.usage.prompt_tokens for response in responses)
    return Outcome(
        {TOTAL: elapsed, STEPS: len(responses), **await count_tokens(session, responses)},
        answers=[
            (r.content.strip(), [(call.name, call.arguments) for call in r.tool_calls]) for r in responses
        ],
        request_tokens=longest + calls * _CALL_TOKENS // 2 + _ANSWER_TOKENS,  # A peer's calls may be longer.
    )


async def run_agent(runtime: Runtime, tasks: Sequence[Task]) -> list[LlmResponse]:
    """Put the tasks to one agent, and return the reply of each of its steps."""
    toolset = tasks[0].toolset
    request = "\n".join(f"{number}. {task.request}" for number, task in enumerate(tasks, 1))
    chance = random.Random(request)
    async with runtime.context(tools=[_service(spec.name, chance) for spec in toolset.tools]) as ctx:
        ctx.llm = paced = _Paced(ctx.llm, len(tasks))
        with suppress(IncompleteOutput):  # The answer reached its cap.
            await react(ctx, toolset.system, request, tools=toolset.tools, temperature=0)
    return [reply.response for reply in paced.replies if reply.response]


def _service(name: str, chance: random.Random) -> Callable[..., Any]:
    """A tool whose results depend on the step alone, so that every system reads as much."""

    @tool(name=name)
    async def serve(**arguments: Any) -> dict[str, Any]:
        """Carry out a call."""
        return {
            "status": "ok",
            "reference": f"{chance.getrandbits(32):08x}",
            "elapsed_ms": chance.randrange(20, 900),
            "note": chance.choice(_NOTES),
        }

    return serve


class _Paced(LlmProxy):
    """Requires a call at each of the first steps, then forbids one: every model takes the same path."""

    def __init__(self, llm: LlmProxy, calls: int) -> None:
        self._llm = llm
        self._calls = calls
        self.replies: list[LlmStream] = []

    def context_length(self, backend: str | None = None) -> None:
        """Unknown, so that no system's history is compacted."""

    def stream(self, messages: Messages, **options: Unpack[Options]) -> LlmStream:
        if len(self.replies) < self._calls:
            options.update(
                {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": _CALL_TOKENS}
            )
        else:
            options.update({"tool_choice": "none", "max_tokens": _ANSWER_TOKENS})
        self.replies.append(self._llm.stream(messages, **options))
        return self.replies[-1]
