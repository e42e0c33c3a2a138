"""Each gate is a check on the engine. Its twin switches the optimisation off and needs the check to fail."""

from dataclasses import replace
from tempfile import TemporaryDirectory

import anyio
import pytest

from apollia_core import Runtime
from apollia_core.bench.suites.agents import run_agent
from apollia_core.bench.suites.fleet import answer
from apollia_core.bench.workloads.fleet_tasks import TASKS
from apollia_core.bench.workloads.prose import STORIES, logbook
from apollia_core.bench.workloads.toolsets import SHOP
from apollia_core.types import Optimisations

# The fleet's requests for one tool, with that tool alone: a prompt that is quick to evaluate.
REFUNDS = [
    replace(task, toolset=replace(SHOP, tools=SHOP.tools[:1]))
    for task in TASKS
    if task.tool == "refund_order"
]


async def shared_prefix(model, on):
    """Prompt tokens evaluated by four simultaneous cold requests, in prompts."""
    async with Runtime(model, optimisations=Optimisations(prefix_sharing=on)) as runtime:
        prompts = [task.messages for task in REFUNDS]
        responses = await runtime.llm.complete_many(prompts, tools=SHOP.tools[:1], max_tokens=1)
        return runtime.stats().prefilled_tokens / responses[0].usage.prompt_tokens


async def agent_steps(model, on):
    """Prompt tokens evaluated by a loop of three steps, in last prompts."""
    async with Runtime(model, optimisations=Optimisations(prefix_sharing=on)) as runtime:
        *_, last = await run_agent(runtime, REFUNDS[:2])
        return runtime.stats().prefilled_tokens / last.usage.prompt_tokens


async def batching(model, on):
    """Forward passes for each token of four requests."""
    async with Runtime(model, optimisations=Optimisations(drafting=False)) as runtime:
        prompts = [[{"role": "user", "content": story}] for story in STORIES[:4]]
        await runtime.llm.complete_many(prompts, temperature=0, max_tokens=16, max_concurrency=4 if on else 1)
        return passes_per_token(runtime)


async def forced_tokens(model, on):
    """Forward passes for each token of a call."""
    async with Runtime(model, optimisations=Optimisations(forced_tokens=on, drafting=False)) as runtime:
        await answer(runtime.llm, REFUNDS[:1], in_flight=1)
        return passes_per_token(runtime)


async def drafting(model, on):
    """Forward passes for each token of a reply that repeats its prompt."""
    async with Runtime(model, optimisations=Optimisations(drafting=on)) as runtime:
        text = logbook(model, 80)
        echo = [{"role": "user", "content": f"Repeat this:\n{text}"}, {"role": "assistant", "content": text}]
        await runtime.llm.complete([*echo, echo[0]], temperature=0, max_tokens=64)
        return passes_per_token(runtime)


async def restart(model, on):
    """The share of a known prompt that a new engine evaluates."""
    with TemporaryDirectory() as folder:
        for request in STORIES[0], "Who was on board?":
            async with Runtime(model, prefix_cache_dir=folder if on else None) as runtime:
                response = await runtime.llm.chat(logbook(model, 512), request, max_tokens=1)
                share = runtime.stats().prefilled_tokens / response.usage.prompt_tokens
    return share


def passes_per_token(runtime):
    stats = runtime.stats()
    return stats.forward_passes / stats.generated_tokens


CEILINGS = {
    shared_prefix: 1.6,
    agent_steps: 1.05,
    batching: 0.5,
    forced_tokens: 0.7,
    drafting: 0.6,
    restart: 0.1,
}
each_gate = pytest.mark.parametrize("cost", CEILINGS, ids=lambda cost: cost.__name__)


@each_gate
def test_gate(chat_model, cost):
    assert anyio.run(cost, chat_model, True) < CEILINGS[cost]


@each_gate
def test_gate_fails_without_its_optimisation(chat_model, cost):
    assert anyio.run(cost, chat_model, False) >= CEILINGS[cost]
