"""The loop on a real model, judged by the engine's counters and not by the model's wit."""

from contextlib import suppress
from itertools import pairwise
from typing import Literal

import pytest

from apollia_core import Conversation, Runtime, react
from apollia_core.errors import StepLimitReached
from apollia_core.harness.events import Compacted, StepFinished

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_each_step_evaluates_only_its_new_tokens(tool_model):
    readings = iter(range(100))
    steps = []

    # With no argument to choose, the grammar would write the whole call and the model would not run.
    def read_gauge(side: Literal["left", "right"]) -> str:
        """Read the pressure gauge."""
        return f"The gauge shows {next(readings)} bar."

    def note(event):
        if isinstance(event, StepFinished):
            steps.append(event.response.usage)

    async with Runtime(model=tool_model) as runtime:
        ctx = runtime.context(tools=[read_gauge], on_event=note)
        history = Conversation()
        while len(steps) < 12:
            options = {"tool_choice": "required", "parallel_tool_calls": False, "stop": ".", "temperature": 0}
            with suppress(StepLimitReached):
                await react(ctx, "You watch a boiler.", "Read it.", history=history, max_steps=6, **options)
        prefilled = runtime.stats().prefilled_tokens

    slack = 20  # A new question rewrites the closing words of the turn before it.
    assert steps[0].prompt_tokens > 5 * slack
    for before, after in pairwise(steps):
        assert after.cached_tokens >= before.prompt_tokens - slack
    assert steps[0].prompt_tokens < prefilled <= steps[-1].prompt_tokens + 2 * slack


async def test_a_real_summary_keeps_the_cached_prefix(chat_model):
    seen = []
    past = [
        {"role": role, "content": f"Shelf {n} holds {n * 7} boxes of screws and nothing else."}
        for n in range(16)
        for role in ("user", "assistant")
    ]
    system = "You keep the stock of a hardware shop. " * 8
    history = Conversation(past)
    async with Runtime(model=chat_model, context_length=768) as runtime:
        ctx = runtime.context(on_event=seen.append)
        await react(ctx, system, "Say hello.", history=history, temperature=0, stop=".")
    summaries = [event.summary for event in seen if isinstance(event, Compacted)]
    assert summaries and summaries[-1] in history.messages[2]["content"]
    usage = seen[-1].response.usage
    assert usage.prompt_tokens < 768 * 0.75 and usage.cached_tokens > 72
