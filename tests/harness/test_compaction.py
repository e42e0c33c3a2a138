import json
from itertools import pairwise

import pytest

from apollia_core import Budget, Conversation, react
from apollia_core.errors import BackendError, BudgetExceeded, ContextOverflow
from apollia_core.harness.events import Compacted, Retry
from apollia_core.types import Finished, TextDelta, Usage
from tests.harness.script import assert_calls_keep_their_results, call

pytestmark = pytest.mark.anyio

SYSTEM, TASK = "You audit shelves.", "Check every shelf."


def check_shelf(n: int) -> str:
    return f"Shelf {n} holds " + ", ".join(f"box {n * 7 + i}" for i in range(25))


class Worker:
    """Calls a tool `steps` times, two at once now and then, and enforces a context as a model would."""

    def __init__(
        self, steps, *, context_length=4096, limit=4096, bytes_per_token=3, summary="Shelves were checked."
    ):
        self.context_length, self.limit, self.bytes_per_token = context_length, limit, bytes_per_token
        self.steps, self.summary = iter(range(steps)), summary
        self.requests, self.overflows = [], 0

    async def generate(self, request):
        tokens = int(len(json.dumps(request.messages) + repr(request.tools)) / self.bytes_per_token)
        if tokens > self.limit:
            self.overflows += 1
            raise ContextOverflow("too long", tokens, self.limit)
        self.requests.append((request.tool_choice, request.tools, list(request.messages)))
        if request.tool_choice == "none":
            if isinstance(self.summary, Exception):
                raise self.summary
            yield TextDelta(self.summary)
        elif (n := next(self.steps, None)) is None:
            yield TextDelta("All done.")
        else:
            yield call("check_shelf", n=n)
            if n % 5 == 0:
                yield call("check_shelf", n=-n)
        yield Finished("end_turn", Usage(tokens, 10))

    async def aclose(self):
        pass


@pytest.mark.parametrize("options", [{}, {"bytes_per_token": 1.5}, {"context_length": None}])
async def test_a_hundred_steps_fit_4096_tokens(scripted, options):
    seen, history = [], Conversation()
    ctx, worker = scripted(Worker(100, **options), tools=[check_shelf], on_event=seen.append)
    assert await react(ctx, SYSTEM, TASK, history=history, max_steps=101) == "All done."

    compactions = sum(isinstance(event, Compacted) for event in seen)
    assert 4 <= compactions <= 30
    assert worker.overflows <= (2 if "context_length" in options else 0)
    for _, tools, messages in worker.requests:
        assert [m["content"] for m in messages[:2]] == [SYSTEM, TASK]
        assert tools == worker.requests[0][1]
        assert_calls_keep_their_results(messages)
        assert all(a["role"] != b["role"] or a["role"] == "tool" for a, b in pairwise(messages))
    for (_, _, before), (choice, _, after) in pairwise(worker.requests):
        if choice == "none":  # A summary request adds one message to what the engine has cached.
            assert after[:-1] == before[: len(after) - 1] or worker.overflows
    assert "Shelves were checked." in history.messages[2]["content"]
    assert history.messages[-2]["content"] == check_shelf(99)
    assert sum(m["role"] == "tool" for m in history.transcript) == 120
    assert history.usage.completion_tokens == 10 * (101 + compactions)


@pytest.mark.parametrize("summary", [BackendError("down"), " "])
async def test_a_failed_summary_loses_nothing(scripted, summary):
    seen, history = [], Conversation()
    ctx, _ = scripted(Worker(100, summary=summary), tools=[check_shelf], on_event=seen.append)
    with pytest.raises(ContextOverflow):
        await react(ctx, SYSTEM, TASK, history=history, max_steps=101)
    assert any(isinstance(event, Retry) for event in seen)
    assert history.messages == history.transcript and len(history.messages) > 20


async def test_summaries_count_against_the_budget(scripted):
    ctx, worker = scripted(Worker(100), tools=[check_shelf], budget=Budget(max_steps=30))
    with pytest.raises(BudgetExceeded):
        await react(ctx, SYSTEM, TASK, max_steps=101)
    choices = [choice for choice, _, _ in worker.requests]
    assert len(choices) == 30 and "none" in choices


async def test_a_history_several_contexts_long_is_summarised_in_parts(scripted):
    past = [{"role": r, "content": f"{r} says {n} " * 20} for n in range(100) for r in ("user", "assistant")]
    history = Conversation(list(past))
    ctx, worker = scripted(Worker(0))
    assert await react(ctx, SYSTEM, TASK, history=history) == "All done."
    sent = [m for _, _, messages in worker.requests for m in messages]
    assert all(message in sent for message in past)
    assert history.messages[-3:-1] == [past[-1], {"role": "user", "content": TASK}]


async def test_a_task_that_cannot_fit_says_so(scripted):
    ctx, worker = scripted(Worker(0))
    with pytest.raises(ContextOverflow):
        await react(ctx, SYSTEM, "word " * 5000)
    assert (worker.overflows, worker.requests) == (1, [])
