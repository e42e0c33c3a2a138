"""What an agent loop costs per step when the model takes no time, early and late in a long task.

Every framework gets a scripted model that asks for one call of the same plain function at each step.
A step is the time from one call of that function to the next. With --peers, pydantic-ai and smolagents
run too (pip install pydantic-ai-slim smolagents).
"""

from __future__ import annotations

import asyncio
import gc
import importlib
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from itertools import pairwise
from typing import Any, TypeAlias

import click

from apollia_core.bench.report.results import OURS, Metric, Report, Sample, Skipped
from apollia_core.harness import react
from apollia_core.runtime import Runtime
from apollia_core.testing import ScriptedBackend
from apollia_core.types import ToolCall

OPTIONS = [click.Option(["--steps"], type=click.IntRange(min=40), default=1000, help="Steps in the task.")]

CASE = "scripted task"
WHOLE = Metric("mean step", "µs", "lower")
EARLY = Metric("step 10", "µs", "lower")
LATE = Metric("last steps", "µs", "lower")
GROWTH = Metric("last steps over step 10", "x")

_SYSTEM, _TASK, _ANSWER = "You track parcels.", "Check every order.", "All checked."
_SAMPLED = 15  # steps around each point, of which the median counts

Lookup: TypeAlias = Callable[[str], str]
Loop: TypeAlias = Callable[[Lookup, int], object]


def run(report: Report, steps: int = 1000) -> None:
    loops: dict[str, Loop] = {OURS: with_react}
    if report.settings.peers:
        loops |= {"pydantic-ai": _pydantic_ai, "smolagents": _smolagents}
    if report.settings.quick:
        steps = min(steps, 200)
    for name, loop in list(loops.items()):
        try:
            measure(loop, 2 * _SAMPLED)  # Imports and caches, outside the timing.
        except Skipped as reason:
            report.skip(name, str(reason))
            del loops[name]
    report.interleave(CASE, {name: partial(measure, loop, steps) for name, loop in loops.items()})
    report.note(f"The task has {steps:,} steps. Step 10 and the last steps are medians of {_SAMPLED}.")
    report.note("apollia and pydantic-ai run the function on a worker thread; smolagents runs it inline.")
    for name, package in (("pydantic-ai", "pydantic-ai-slim"), ("smolagents", "smolagents")):
        if name in loops:
            report.note(f"{name} {version(package)}")


def measure(loop: Loop, steps: int) -> Sample:
    times: list[float] = []

    def get_delivery_status(order_id: str) -> str:
        """Say where an order is.

        Args:
            order_id: The order's number.
        """
        times.append(time.perf_counter())
        return f"Order {order_id} left the depot."

    gc.collect()
    answer = loop(get_delivery_status, steps)
    if answer != _ANSWER or len(times) != steps:
        raise RuntimeError(f"expected {steps} calls and an answer; got {len(times)} and {answer!r}")
    costs = [(after - before) * 1e6 for before, after in pairwise(times)]
    early, late = statistics.median(costs[2 : 2 + _SAMPLED]), statistics.median(costs[-_SAMPLED:])
    return {WHOLE: statistics.fmean(costs), EARLY: early, LATE: late, GROWTH: late / early}


def _calls(steps: int) -> Iterator[ToolCall]:
    return (ToolCall(f"call_{i}", "get_delivery_status", {"order_id": f"A-{i}"}) for i in range(steps))


def with_react(lookup: Lookup, steps: int) -> str:
    async def task() -> str:
        async with Runtime(backends={"scripted": ScriptedBackend([*_calls(steps), _ANSWER])}) as runtime:
            return await react(runtime.context(tools=[lookup]), _SYSTEM, _TASK, max_steps=steps + 1)

    return asyncio.run(task())


def _pydantic_ai(lookup: Lookup, steps: int) -> object:
    ai = _peer("pydantic_ai", "pydantic-ai-slim")
    function = _peer("pydantic_ai.models.function", "pydantic-ai-slim")
    parts = [ai.ToolCallPart(c.name, c.arguments, c.id) for c in _calls(steps)] + [ai.TextPart(_ANSWER)]
    # Given no usage, its scripted model would count the tokens of the whole history at each step.
    replies = iter(
        [ai.ModelResponse([p], usage=ai.RequestUsage(input_tokens=1, output_tokens=1)) for p in parts]
    )

    async def reply(messages: object, info: object) -> object:
        return next(replies)

    agent = ai.Agent(function.FunctionModel(reply), system_prompt=_SYSTEM, tools=[lookup])
    return asyncio.run(agent.run(_TASK, usage_limits=ai.UsageLimits(request_limit=None))).output


def _smolagents(lookup: Lookup, steps: int) -> object:
    smol = _peer("smolagents", "smolagents")
    models = smol.models

    def message(call: ToolCall) -> object:
        function = models.ChatMessageToolCallFunction(name=call.name, arguments=call.arguments)
        calls = [models.ChatMessageToolCall(function=function, id=call.id, type="function")]
        return models.ChatMessage(role=models.MessageRole.ASSISTANT, content="", tool_calls=calls)

    final = ToolCall("last", "final_answer", {"answer": _ANSWER})
    replies = iter([message(call) for call in (*_calls(steps), final)])
    model = smol.Model()
    model.generate = lambda *arguments, **options: next(replies)
    agent = smol.ToolCallingAgent(
        [smol.tool(lookup)],
        model,
        instructions=_SYSTEM,
        max_steps=steps + 1,
        verbosity_level=smol.LogLevel.OFF,
    )
    return agent.run(_TASK)


def _peer(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Skipped(f"pip install {package}") from None
