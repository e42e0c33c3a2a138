import datetime
import sys
import threading

import anyio
import pydantic
import pytest

from apollia_core import Advice, Budget, Conversation, Runtime, react, tool
from apollia_core.errors import ApolliaError, BackendError, BudgetExceeded, IncompleteOutput, StepLimitReached
from apollia_core.harness import ToolError, events
from apollia_core.testing import ScriptedBackend
from apollia_core.types import MalformedCall
from tests.harness.script import assert_calls_keep_their_results, call, results

pytestmark = pytest.mark.anyio


def double(n: int) -> int:
    """Double a number."""
    return 2 * n


async def test_a_result_goes_back_and_the_answer_comes_out(scripted):
    seen = []
    asked = call("double", n=21)
    ctx, backend = scripted([asked, "It is 42."], tools=[double], on_event=seen.append)
    assert await react(ctx, "Count.", "Twice 21?") == "It is 42."
    assert results(backend) == [
        {"role": "tool", "tool_call_id": asked.id, "name": "double", "content": "42", "is_error": False}
    ]
    assert [[t.name for t in request.tools] for request in backend.requests] == [["double"]] * 2
    assert backend.requests[0].sampling.temperature == 0.3
    assert [type(e).__name__ for e in seen if not isinstance(e, events.Token)] == [
        *["StepStarted", "StepFinished", "ToolCalled", "ToolReturned", "StepStarted", "StepFinished"]
    ]
    assert "".join(e.text for e in seen if isinstance(e, events.Token)) == "It is 42."


async def test_calls_run_together_and_come_back_in_order(scripted):
    threads = threading.Barrier(50, timeout=10)
    last_ran = anyio.Event()

    def blocking(n: int):
        threads.wait()
        return n

    async def first():
        await last_ran.wait()
        return "first"

    async def last():
        last_ran.set()
        return "last"

    calls = [call("first"), *(call("blocking", n=n) for n in range(50)), call("last")]
    ctx, backend = scripted([calls, "done"], tools=[blocking, first, last])
    await react(ctx, "s", "u", tool_timeout=10)
    assert [r["content"] for r in results(backend)] == ["first", *map(str, range(50)), "last"]
    assert [r["tool_call_id"] for r in results(backend)] == [c.id for c in calls]


def divide(n: int):
    return 1 / n


async def refuse():
    raise ToolError("no such order")


def leave():
    sys.exit(3)


@tool(timeout=0.05)
async def hang():
    await anyio.sleep_forever()


@tool(timeout=0.05)
def block():
    threading.Event().wait(1)


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        (call("divide", n=0), "ZeroDivisionError: division by zero\nThe call failed."),
        (call("divide", n="many"), "invalid arguments: n: "),
        (call("divide"), "n: Field required"),
        (call("devide", n=1), "unknown tool 'devide'; the tools are: divide, "),
        (call("refuse"), "no such order"),
        (call("leave"), "SystemExit: 3"),
        (call("hang"), "timed out after 0.05 s"),
        (call("block"), "timed out after 0.05 s"),
        (MalformedCall('<tool_call>{"name": ', "cut off"), '(cut off): <tool_call>{"name": '),
    ],
)
async def test_a_failure_is_a_result_and_the_model_tries_again(scripted, mistake, expected):
    ctx, backend = scripted(
        [mistake, call("divide", n=2), "half"], tools=[divide, refuse, leave, hang, block]
    )
    assert await react(ctx, "s", "u") == "half"
    failed, retried = results(backend)
    assert failed["is_error"] and expected in failed["content"]
    assert "apollia_core/harness" not in failed["content"]
    assert (retried["is_error"], retried["content"]) == (False, "0.5")
    assert_calls_keep_their_results(backend.requests[-1].messages)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, "null"),
        ({"où": datetime.date(2027, 1, 2)}, '{"où":"2027-01-02"}'),
        (b"caf\xc3\xa9", "café"),
        ("bad\udcffname", "bad?name"),
        ([b"\xff"], "[b'\\xff']"),
    ],
)
async def test_any_result_becomes_text(scripted, value, text):
    def give():
        return value

    ctx, backend = scripted([call("give"), "done"], tools=[give])
    await react(ctx, "s", "u")
    assert results(backend)[0]["content"] == text


async def test_a_tool_can_be_renamed_be_a_method_and_take_the_context(scripted):
    class Shop:
        city = "Lyon"

        @tool(name="where", description="Find the shop.")
        def locate(self, ctx):
            return f"{self.city} {ctx.secrets.list_names()}"

    ctx, backend = scripted([call("where"), "done"], tools=[Shop().locate], secrets=["key"])
    await react(ctx, "s", "u")
    (spec,) = backend.requests[0].tools
    assert (spec.name, spec.description, spec.input_schema["properties"]) == ("where", "Find the shop.", {})
    assert results(backend)[0]["content"] == "Lyon ['key']"


async def test_a_descriptor_runs_by_name_through_the_context(scripted):
    ctx, backend = scripted([[call("double", n=2), call("ghost")], "done"], tools=[double, divide])
    await react(
        ctx, "s", "u", tools=[await ctx.tools.describe("double"), {"name": "ghost", "description": ""}]
    )
    assert [t.name for t in backend.requests[0].tools] == ["double", "ghost"]
    assert [(r["is_error"], r["content"][:14]) for r in results(backend)] == [
        (False, "4"),
        (True, "tool not found"),
    ]


@pytest.mark.parametrize("cycle", [[1], [1, 2], [1, 2, 3]])
@pytest.mark.parametrize(
    ("rounds", "name", "options"),
    [(3, "devide", {}), (3, "double", {"max_repeats": 3}), (10, "double", {"max_steps": 99})],
)
async def test_going_round_in_circles_asks_for_the_answer(scripted, cycle, rounds, name, options):
    ctx, backend = scripted([*(call(name, n=n) for n in cycle * rounds), "So be it."], tools=[double])
    assert await react(ctx, "s", "u", **options) == "So be it."
    *before, last = backend.requests
    assert {request.tool_choice for request in before} == {"auto"}
    assert (last.tool_choice, last.tools) == ("none", before[0].tools)
    assert "final answer" in last.messages[-1]["content"]


@pytest.mark.parametrize(("max_steps", "last_choice"), [(15, "auto"), (8, "none")])
async def test_a_status_can_be_polled_until_it_changes(scripted, max_steps, last_choice):
    statuses = iter(["pending"] * 7 + ["done"])

    def poll():
        return next(statuses)

    polls = min(8, max_steps - 1)
    ctx, backend = scripted([*(call("poll") for _ in range(polls)), "Here it is."], tools=[poll])
    await react(ctx, "s", "u", max_steps=max_steps)
    assert [request.tool_choice for request in backend.requests] == ["auto"] * polls + [last_choice]
    assert [m["content"] for m in backend.requests[-1].messages].count(Advice().repeated_result) == 1


async def test_an_error_says_what_to_do_next_and_its_trace_goes_to_the_log(scripted, caplog):
    caplog.set_level("INFO")
    mistakes = [call("divide", n=0), call("refuse"), call("divide"), call("divide", n=0), "No."]
    ctx, backend = scripted(mistakes * 2, tools=[divide, refuse])
    await react(ctx, "s", "u")
    advice, error = Advice(), "ZeroDivisionError: division by zero"
    assert [result["content"] for result in results(backend)] == [
        f"{error}\n{advice.exception}",
        "no such order",
        f"invalid arguments: n: Field required\n{advice.invalid_arguments}",
        f"{error}\n{advice.repeated_failure}",
    ]
    assert "return 1 / n" in caplog.text
    await react(ctx, "s", "u", advice=Advice(guidance="Look first.", exception="", traceback=True))
    assert backend.requests[-1].messages[0]["content"] == "s\n\nLook first."
    assert "in divide\n    return 1 / n" in results(backend)[0]["content"]
    assert results(backend)[0]["content"].endswith(error)


async def test_polling_with_new_results_goes_on_to_the_step_limit(scripted):
    progress = iter(range(100))

    def poll():
        return next(progress)

    ctx, backend = scripted([call("poll") for _ in range(20)], tools=[poll])
    with pytest.raises(StepLimitReached) as raised:
        await react(ctx, "s", "u", max_steps=6)
    assert [request.tool_choice for request in backend.requests] == ["auto"] * 6
    assert [m["content"] for m in raised.value.transcript if m["role"] == "tool"] == list("012345")


async def test_tool_choice_binds_the_first_step_only(scripted):
    ctx, backend = scripted([call("double", n=1), "2"], tools=[double])
    await react(ctx, "s", "u", tool_choice="required")
    assert [request.tool_choice for request in backend.requests] == ["required", "auto"]


async def test_a_conversation_carries_messages_and_usage(scripted):
    ctx, backend = scripted([call("double", n=1), "Two.", "You asked for two."], tools=[double])
    history = Conversation()
    messages = history.messages
    await react(ctx, "old", "Twice one?", history=history)
    await react(ctx, "new", "What did I ask?", history=history)
    assert history.messages is messages
    assert [m["role"] for m in messages] == [
        "system",
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
        "assistant",
    ]
    assert backend.requests[-1].messages == messages[:-1]
    assert messages[0]["content"] == "new"
    assert history.usage == ctx.budget.usage
    assert history.usage.completion_tokens == 6


async def test_a_failed_first_step_leaves_no_unanswered_question(scripted):
    ctx, _ = scripted([BackendError("down"), "Hello."])
    history = Conversation()
    with pytest.raises(BackendError):
        await react(ctx, "s", "Hi", history=history)
    await react(ctx, "s", "Hi", history=history)
    assert [m["content"] for m in history.messages] == ["s", "Hi", "Hello."]
    assert history.transcript == history.messages


async def test_cancelling_keeps_the_results_that_came(scripted):
    async def stall():
        await anyio.sleep_forever()

    def stop_after_a_result(event):
        if isinstance(event, events.ToolReturned):
            scope.cancel()

    ctx, _ = scripted(
        [[call("stall"), call("double", n=2)]], tools=[stall, double], on_event=stop_after_a_result
    )
    history = Conversation()
    with anyio.CancelScope() as scope:
        await react(ctx, "s", "u", history=history)
    assert [m["content"] for m in history.messages[-2:]] == ["interrupted before it returned", "4"]
    assert_calls_keep_their_results(history.messages)


async def test_backend_chooses_who_answers():
    backends = {"a": ScriptedBackend(["from a"]), "b": ScriptedBackend(["from b"])}
    async with Runtime(backends=backends, default_backend="a") as runtime:
        assert await react(runtime.context(), "s", "u", backend="b") == "from b"


class Total(pydantic.BaseModel):
    value: int


@pytest.mark.parametrize("ending", [['{"value": 4}'], ["It is four.", '{"value": 4}']])
async def test_a_schema_gives_a_typed_answer(scripted, ending):
    ctx, backend = scripted([call("double", n=2), *ending], tools=[double])
    assert await react(ctx, "s", "u", schema=Total) == Total(value=4)
    assert [request.schema is not None for request in backend.requests] == [False, False, True][
        : 1 + len(ending)
    ]


class Even(pydantic.BaseModel):
    value: int = pydantic.Field(multiple_of=2)


@pytest.mark.parametrize("tools", [[], [double]])
async def test_an_answer_that_fails_its_schema_goes_back_with_the_error(scripted, tools):
    ctx, backend = scripted(['{"value": 3}', '{"value": 4}', *['{"value": 5}'] * 4], tools=tools)
    history = Conversation()
    assert await react(ctx, "s", "u", schema=Even, history=history) == Even(value=4)
    wrong, told, right = (message["content"] for message in history.messages[2:])
    assert (wrong, right) == ('{"value": 3}', '{"value": 4}') and "multiple of 2" in told
    with pytest.raises(IncompleteOutput, match="multiple of 2"):
        await react(ctx, "s", "u", schema=Even)
    assert len(backend.requests) == 2 + 3


async def test_with_no_tools_the_schema_binds_at_once(scripted):
    ctx, backend = scripted(["[1]"])
    assert await react(ctx, "s", "u", schema={"type": "array"}) == [1]
    assert backend.requests[0].schema == {"type": "array"}


async def test_a_cut_answer_is_an_error(scripted):
    ctx, _ = scripted(["one two three"])
    with pytest.raises(IncompleteOutput) as raised:
        await react(ctx, "s", "u", max_tokens=2)
    assert raised.value.response.content == "one two"


async def only_drafts(asked):
    return asked.arguments["name"] == "draft"


@pytest.mark.parametrize(
    ("approve", "deleted"), [(None, []), (lambda asked: False, []), (only_drafts, ["draft"])]
)
async def test_a_dangerous_tool_runs_only_when_approved(scripted, approve, deleted):
    gone = []

    @tool(dangerous=True)
    def delete(name: str):
        gone.append(name)

    calls = [call("delete", name="draft"), call("delete", name="thesis"), call("double", n=1)]
    ctx, backend = scripted([calls, "done"], tools=[delete, double])
    await react(ctx, "s", "u", approve=approve)
    assert gone == deleted
    assert [r["is_error"] for r in results(backend)] == [not deleted, True, False]


@pytest.mark.parametrize(
    ("limit", "requests"), [({"max_steps": 2}, 2), ({"max_tool_calls": 3}, 2), ({"max_total_tokens": 3}, 1)]
)
async def test_a_spent_budget_ends_the_loop(scripted, limit, requests):
    replies = [[call("double", n=n), call("double", n=-n)] for n in range(9)]
    ctx, backend = scripted(replies, tools=[double], budget=Budget(**limit))
    history = Conversation()
    with pytest.raises(BudgetExceeded, match=next(iter(limit))):
        await react(ctx, "s", "u", history=history)
    assert len(backend.requests) == requests
    assert_calls_keep_their_results(history.messages)


async def test_the_wall_clock_stops_a_tool(scripted):
    async def stall():
        await anyio.sleep_forever()

    ctx, _ = scripted([call("stall")], tools=[stall], budget=Budget(wall_clock_secs=0.2))
    with anyio.fail_after(10), pytest.raises(BudgetExceeded, match="wall_clock_secs"):
        await react(ctx, "s", "u")


@pytest.mark.parametrize(
    "options",
    [{"max_steps": 0}, {"history": []}, {"tools": [double, double]}, {"tools": double}, {"tool_timeout": -1}],
)
async def test_bad_arguments_are_named(scripted, options):
    ctx, backend = scripted(["unused"])
    with pytest.raises(ValueError, match=next(iter(options))):
        await react(ctx, "s", "u", **options)
    assert not backend.requests


async def test_a_closed_context_refuses_work(scripted):
    ctx, _ = scripted(["unused"])
    await ctx.aclose()
    with pytest.raises(ApolliaError, match="closed"):
        await react(ctx, "s", "u")


async def test_call_markup_after_the_repeat_guard_is_no_answer():
    def fail():
        raise OSError

    calls = [call("fail") for number in range(3)]
    backend = ScriptedBackend([*calls, '<tool>[{"name": "fail", "arguments": {}}]</tool>'])
    async with Runtime(backends={"scripted": backend}) as runtime:
        with pytest.raises(IncompleteOutput, match="a call in place of its answer"):
            await react(runtime.context(tools=[fail]), "", "Go.")
