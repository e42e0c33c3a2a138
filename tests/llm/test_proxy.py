import itertools

import anyio
import pytest
from pydantic import BaseModel

from apollia_core import Budget, Runtime, ToolCall
from apollia_core.errors import (
    ApolliaError,
    BackendError,
    BackendNotConfigured,
    BudgetExceeded,
    ContextOverflow,
    IncompleteOutput,
    UnsupportedContent,
)
from apollia_core.llm.messages import normalise
from apollia_core.testing import ScriptedBackend
from apollia_core.types import Finished, TextDelta, Usage

pytestmark = pytest.mark.anyio
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


def scripted(*replies):
    return Runtime(backends={"scripted": ScriptedBackend(replies)})


class Endless(ScriptedBackend):
    running = 0

    async def generate(self, request):
        self.running += 1
        try:
            while True:
                yield TextDelta("word ")
                await anyio.sleep(0)
        finally:
            self.running -= 1


async def test_a_response_holds_the_whole_reply():
    call = ToolCall("c1", "locate", {"order": "A-17"})
    backend = ScriptedBackend([["Let me look.", call], "Found."])
    llm = Runtime(backends={"scripted": backend}).llm
    response = await llm.chat("Track.", "Where?", stop="END", seed=3, temperature=None)
    assert (response.content, response.tool_calls, response.stop_reason) == (
        "Let me look.",
        [call],
        "tool_use",
    )
    assert (response.backend, response.usage) == ("scripted", Usage(2, 4, cost_usd=0.0))
    await llm.complete([*HI, response.message, {"role": "tool", "tool_call_id": "c1", "content": "Lyon"}])
    first, second = backend.requests
    assert (first.stop, first.sampling.seed, first.sampling.temperature) == (("END",), 3, None)
    assert (second.sampling.temperature, second.messages[-1]["name"]) == (0.7, "locate")


async def test_a_normalised_history_is_not_read_again_and_requests_stay_snapshots():
    backend = ScriptedBackend(itertools.repeat("Fine."))
    llm = Runtime(backends={"scripted": backend}).llm
    history = normalise(HI)
    for _ in range(3):
        history.append((await llm.complete(history)).message)
    assert [len(request.messages) for request in backend.requests] == [1, 2, 3]
    assert backend.requests[2].messages[1] is history[1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"top_p": 2}, "top_p"),
        ({"seed": True}, "seed"),
        ({"stop": [""]}, "stop"),
        ({"thinking": "false"}, "thinking"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tool_choice": "locate"}, "'locate'"),
        ({"schema": "json"}, "schema must be"),
        ({"schema": {"type": "text"}}, r"\$\.type"),
        ({"messages": []}, "empty"),
        ({"messages": "Hi"}, "list of dicts"),
    ],
)
def test_bad_arguments_fail_at_the_call(options, cause):
    with pytest.raises(ValueError, match=cause):
        scripted().llm.stream(**{"messages": HI} | options)


def test_an_unknown_keyword_is_not_ignored():
    with pytest.raises(TypeError, match="max_token"):
        scripted().llm.stream(HI, max_token=3)


class Order(BaseModel):
    boxes: int


@pytest.mark.parametrize(
    ("schema", "value"), [(Order, Order(boxes=2)), (Order.model_json_schema(), {"boxes": 2})]
)
async def test_a_schema_gives_a_validated_value_or_the_reply_that_failed(schema, value):
    llm = scripted('{"boxes": 2}', '{"boxes": "many"}', '{"boxes": 2}', ToolCall("c", "count", {})).llm
    assert (await llm.complete(HI, schema=schema)).parsed == value
    with pytest.raises(IncompleteOutput, match="boxes"):
        await llm.complete(HI, schema=schema)
    with pytest.raises(IncompleteOutput, match="max_tokens") as raised:
        await llm.complete(HI, schema=schema, max_tokens=1)
    assert raised.value.response.content == '{"boxes":'
    assert (await llm.complete(HI, schema=schema)).parsed is None


async def test_complete_many_keeps_order_and_one_failure_stops_no_other():
    class Echo(ScriptedBackend):
        async def generate(self, request):
            number = int(request.messages[0]["content"])
            for _ in range(10 - number):
                await anyio.sleep(0)
            if number == 3:
                raise ContextOverflow("too long")
            yield TextDelta(str(number))
            yield Finished("end_turn", Usage())

    llm = Runtime(backends={"echo": Echo([])}).llm
    results = await llm.complete_many(
        [[{"role": "user", "content": str(n)}] for n in range(6)], max_concurrency=4
    )
    assert [getattr(r, "content", type(r)) for r in results] == ["0", "1", "2", ContextOverflow, "4", "5"]
    assert await llm.complete_many([]) == []


async def test_a_stream_can_be_awaited_stepped_and_read_once():
    llm = scripted("one two three", ["four", ToolCall("c", "f", {})]).llm
    stream = await llm.stream(HI)
    assert (await anext(stream), stream.response) == ("one", None)
    assert [piece async for piece in stream] == [" two", " three"]
    assert stream.response.content == "one two three"
    stream = llm.stream(HI)
    assert [type(event) async for event in stream.events()] == [TextDelta, ToolCall, Finished]
    with pytest.raises(ApolliaError, match="only once"):
        aiter(stream)


@pytest.mark.parametrize("how", ["break", "raise", "drop", "with", "cancel"])
async def test_leaving_a_stream_stops_its_backend(how):
    backend = Endless([])
    stream = Runtime(backends={"endless": backend}).llm.stream(HI)
    if how == "drop":
        await anext(stream)
        del stream
    elif how == "with":
        async with stream:
            await anext(stream)
    elif how == "raise":
        with pytest.raises(KeyError):
            async for _ in stream:
                raise KeyError
    else:
        with anyio.move_on_after(0.01):
            async for _ in stream:
                assert backend.running == 1
                if how == "break":
                    break
                await anyio.sleep_forever()
    await anyio.wait_all_tasks_blocked()
    assert backend.running == 0


@pytest.mark.parametrize("budget", [Budget(max_total_tokens=5), Budget(wall_clock_secs=0.05)])
async def test_a_spent_budget_ends_a_stream(budget):
    backend = Endless([])
    with pytest.raises(BudgetExceeded):
        async for _ in Runtime(backends={"endless": backend}).context(budget=budget).llm.stream(HI):
            pass
    assert backend.running == 0


async def test_each_call_is_one_step_and_is_charged_exactly():
    ctx = scripted("a b c", "d", "e").context(budget=Budget(max_steps=2, max_total_tokens=100))
    results = await ctx.llm.complete_many([HI] * 3, max_concurrency=1)
    assert isinstance(results[2], BudgetExceeded)
    assert ctx.budget.usage == Usage(2, 4, cost_usd=0.0)


@pytest.mark.parametrize("failure", [BackendError("down"), ContextOverflow("too long")])
async def test_fallback_follows_the_users_list_and_never_a_named_backend(failure):
    backends = {
        "local": ScriptedBackend(itertools.repeat(failure)),
        "unlisted": ScriptedBackend([]),
        "spare": ScriptedBackend(["Here."]),
    }
    llm = Runtime(backends=backends, fallback=["spare"]).llm
    with pytest.raises(type(failure)):
        await llm.complete(HI, backend="local")
    assert (await llm.complete(HI)).backend == "spare"
    assert backends["unlisted"].requests == []


@pytest.mark.parametrize("reply", [UnsupportedContent("image"), ["Half", BackendError("down")]])
async def test_other_failures_do_not_fall_back(reply):
    backends = {"local": ScriptedBackend([reply]), "spare": ScriptedBackend(["Here."])}
    with pytest.raises(ApolliaError):
        await Runtime(backends=backends, fallback=["spare"]).llm.complete(HI)
    assert backends["spare"].requests == []


def test_a_backend_that_is_not_there_fails_at_once():
    with pytest.raises(BackendNotConfigured, match="no local model"):
        scripted().llm.stream(HI, backend="local")
    with pytest.raises(BackendNotConfigured, match=r"'openai'.*\['scripted'\]"):
        scripted().llm.stream(HI, backend="openai")
    undecided = Runtime(backends={"a": ScriptedBackend([]), "b": ScriptedBackend([])}).llm
    with pytest.raises(BackendNotConfigured, match="default_backend"):
        undecided.stream(HI)
    assert (undecided.default_backend, Runtime().llm.default_backend) == ("", "")
