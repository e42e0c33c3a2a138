"""No dangerous call runs unasked, no secret is shown, and no result is shown in part."""

import asyncio
import base64
import functools
import itertools
import json
import sqlite3
import threading
import types
from pathlib import Path
from urllib.parse import quote

import anyio
import numpy as np
import pytest

from apollia_core import Conversation, ToolError, react, tool
from apollia_core.errors import IncompleteOutput
from apollia_core.harness import Secrets, events
from apollia_core.testing import ScriptedBackend
from apollia_core.types import Finished
from tests.harness.script import call, results

pytestmark = pytest.mark.anyio


def passing_on(function):
    def wrapper(**arguments):
        return function(**arguments)

    return wrapper


def wrapped(function):
    return functools.wraps(function)(passing_on(function))


WRAPPERS = {
    "partial": lambda f: functools.partial(f, shop="b"),
    "marked again": tool(timeout=5),
    "renamed partial": lambda f: tool(description="Other.")(functools.partial(f, shop="b")),
    "wraps of a partial": lambda f: wrapped(functools.partial(f, shop="b")),
    "partial of wraps": lambda f: functools.partial(wrapped(f), shop="b"),
    "cache": functools.cache,
    "no wraps": passing_on,
    "a safe copy is made": lambda f: tool(dangerous=False)(f) and f,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
async def test_a_tools_options_survive_every_wrapper(scripted, wrap):
    gone = []

    @tool(dangerous=True, name="erase")
    def delete(name: str, shop: str = "a"):
        gone.append(name)

    ctx, backend = scripted([call("erase", name="x"), "done"] * 2, tools=[wrap(delete)])
    await react(ctx, "s", "u")
    assert gone == [] and "needs approval" in results(backend)[0]["content"]
    await react(ctx, "s", "u", approve=lambda asked: True)
    assert gone == ["x"]


async def test_a_callable_object_and_a_method_stay_dangerous(scripted):
    class Shop:
        @tool(dangerous=True)
        def __call__(self):
            pytest.fail("it ran")

    tools = [Shop(), tool(name="method")(Shop().__call__)]
    ctx, backend = scripted([[call("Shop"), call("method")], "done"], tools=tools)
    await react(ctx, "s", "u")
    assert all("needs approval" in result["content"] for result in results(backend))


@pytest.mark.parametrize("verdict", ["no", "yes", {"approved": False}, 1, None, np.True_])
async def test_only_true_approves_and_anything_but_a_boolean_is_an_error(scripted, verdict):
    @tool(dangerous=True)
    def delete():
        pytest.fail("it ran")

    ctx, _ = scripted([call("delete")], tools=[delete])
    with pytest.raises(ValueError, match="must return True or False"):
        await react(ctx, "s", "u", approve=lambda asked: verdict)


async def test_nobody_is_asked_about_a_call_with_bad_arguments(scripted):
    @tool(dangerous=True)
    def refund(amount: int): ...

    ctx, backend = scripted([call("refund", amount="all"), "done"], tools=[refund])
    await react(ctx, "s", "u", approve=pytest.fail)
    assert results(backend)[0]["content"].startswith("invalid arguments: amount")


@pytest.mark.parametrize("secret", ["sk-live-12345", 'pä"ss\\wo/rd\n+x', "4821"])
async def test_a_declared_secret_reaches_no_model_listener_log_or_file(scripted, secret, tmp_path, caplog):
    caplog.set_level("INFO")
    shown = [secret, json.dumps([secret]), f"?key={quote(secret)}", base64.b64encode(secret.encode())]

    def show(times: int):
        return {"shown": shown * times, "total": 148210}

    def fail(kind: int):
        raise (ToolError, KeyError)[kind](secret)

    seen, history = [], Conversation()
    calls = [call("show", times=1), call("show", times=500), call("fail", kind=0), call("fail", kind=1)]
    ctx, backend = scripted(
        [calls, "done"], tools=[show, fail], secrets={"key": secret}, on_event=seen.append
    )
    await react(ctx, "s", "u", history=history)
    short = json.loads(results(backend)[0]["content"])
    assert [text.rstrip("=") for text in short["shown"]] == [
        "[secret]",
        '["[secret]"]',
        "?key=[secret]",
        "[secret]",
    ]
    assert short["total"] == 148210
    (offloaded,) = history.outputs
    assert json.loads(Path(offloaded).read_text())["shown"] == short["shown"] * 500
    assert [r["content"].split("\n")[0] for r in results(backend)[2:]] == ["[secret]", "KeyError: '[secret]'"]
    returned = [event.content for event in seen if isinstance(event, events.ToolReturned)]
    assert sorted(returned) == sorted(result["content"] for result in results(backend))
    assert "KeyError: '[secret]'" in caplog.text


@pytest.mark.parametrize("given", ["", None])
def test_a_secret_given_as_empty_is_not_taken_from_the_environment(monkeypatch, given):
    monkeypatch.setenv("TOKEN", "the operator's")
    assert Secrets({"token": given}).get("token") is None
    assert Secrets(["token"]).get("token") == "the operator's"


def query(sql):
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    return database.execute(sql)


async def stream():
    yield "a"
    yield {"b": 2}


class Order:
    def __init__(self):
        self.number, self.total = 17, 99


class Summarised(Order):
    def __repr__(self):
        return f"<Order {self.number}>"


class Spelt(Order):
    def __repr__(self):
        return f"Order({self.number}, {self.total})"


class Cut(Order):
    def __str__(self):
        return "17, 18, ..."


class Unprintable:
    def __repr__(self):
        raise RuntimeError("detached")


def cycle():
    items = [1]
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: query("select 7 as id, 'Lyon' as city").fetchone(), '{"id":7,"city":"Lyon"}'),
        (lambda: query("select 7 as id"), '[{"id":7}]'),
        (lambda: query("select 7 as id, 8 as id").fetchall(), '[[["id",7],["id",8]]]'),
        (stream, '["a",{"b":2}]'),
        (lambda: (n for n in range(3)), "[0,1,2]"),
        (lambda: {"a": 1}.items(), '[["a",1]]'),
        (lambda: types.MappingProxyType({"a": types.SimpleNamespace(b=range(2))}), '{"a":{"b":[0,1]}}'),
        (lambda: np.arange(1100), json.dumps(list(range(1100)), separators=(",", ":"))),
        (lambda: b"caf\xe9", "caf\\xe9"),
        (Spelt, '"Order(17, 99)"'),
        (Order, None),
        (lambda: {"orders": [Summarised()]}, None),
        (Cut, None),
        (Unprintable, None),
        (lambda: [stream()], None),
        (lambda: [len], None),
        (cycle, None),
        (itertools.count, None),
        (lambda: (1 / n for n in (1, 0)), None),
    ],
    ids=itertools.count(),
)
async def test_a_result_is_whole_or_an_error(scripted, make, text):
    def give():
        return make()

    ctx, backend = scripted([call("give"), "done"], tools=[give])
    assert await react(ctx, "s", "u") == "done"
    (result,) = results(backend)
    assert result["is_error"] == (text is None) and "0x" not in result["content"]
    assert text in (None, result["content"])


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("calls", [1, 2])
async def test_a_cancelled_future_is_the_tools_own_failure(scripted, anyio_backend, calls):
    async def fetch():
        (future := asyncio.Future()).cancel()
        await future

    async def stall():
        await anyio.sleep_forever()

    ctx, backend = scripted([[call("fetch")] * calls, "done", call("stall")], tools=[fetch, stall])
    assert await react(ctx, "s", "u") == "done"
    assert [r["is_error"] and "CancelledError" in r["content"] for r in results(backend)] == [True] * calls
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(react(ctx, "s", "u"), 0.1)


class Ending(ScriptedBackend):
    """Ends its first reply with `reason`."""

    def __init__(self, reason, replies):
        super().__init__(replies)
        self.reasons = [reason]

    async def generate(self, request):
        async for event in super().generate(request):
            ends = isinstance(event, Finished) and self.reasons
            yield Finished(self.reasons.pop(), event.usage) if ends else event


def wipe():
    pytest.fail("it ran")


@pytest.mark.parametrize("reply", ["", "I cannot.", call("wipe")])
@pytest.mark.parametrize("schema", [None, {"type": "object"}])
async def test_a_refusal_is_not_an_answer(scripted, reply, schema):
    ctx, _ = scripted(Ending("refusal", [reply]), tools=[wipe])
    history = Conversation()
    with pytest.raises(IncompleteOutput, match="refused"):
        await react(ctx, "s", "u", schema=schema, history=history)
    assert [message["role"] for message in history.messages] == ["system"]


@pytest.mark.parametrize("reason", ["max_tokens", "stop_sequence"])
async def test_the_calls_of_a_cut_reply_are_not_run(scripted, reason):
    ctx, backend = scripted(Ending(reason, [call("wipe"), "done"]), tools=[wipe])
    await react(ctx, "s", "u")
    assert results(backend)[0]["content"].startswith(f"not run: the reply was cut off ({reason})")


async def test_a_retry_after_a_timeout_does_not_do_the_work_twice(scripted):
    paid, may_finish = [], threading.Event()

    def pay(amount: int):
        may_finish.wait(20)
        paid.append(amount)
        return "receipt 1"

    def replies():
        yield call("pay", amount=5)
        yield call("pay", amount=5)
        may_finish.set()
        yield call("pay", amount=5)
        yield "done"

    ctx, backend = scripted(replies(), tools=[pay])
    await react(ctx, "s", "u", tool_timeout=0.5)
    first, _, last = results(backend)
    assert "may have had its effect" in first["content"]
    assert (paid, last["content"]) == ([5], "receipt 1")
