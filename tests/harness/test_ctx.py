import logging

import pytest

from apollia_core import Budget, Runtime, agent, on_message, react, run_agent
from apollia_core.errors import ApolliaError, BudgetExceeded
from apollia_core.harness import AgentSession, ToolError, events
from apollia_core.llm.budget import BudgetMeter
from apollia_core.testing import ScriptedBackend
from apollia_core.types import Usage
from tests.harness.script import call, results

pytestmark = pytest.mark.anyio

HELLO = [{"role": "user", "content": "Hello"}]


async def test_streamed_tokens_reach_the_listener(scripted):
    seen = []
    ctx, _ = scripted(["Bonjour à tous"], on_event=seen.append)
    async for token in ctx.llm.stream(messages=HELLO):
        ctx.events.emit_token(token)
    ctx.events.emit_thought("hm", step=1)
    ctx.events.emit_retry(step=1, reason="other", count=2)
    ctx.events.emit_action_parse_error(step=1, raw="{")
    assert seen == [
        *map(events.Token, ["Bonjour", " à", " tous"]),
        events.Thought("hm", 1),
        events.Retry(1, "other", 2),
        events.ActionParseError(1, "{", False),
    ]


async def test_an_async_listener_is_refused(scripted):
    async def listener(event): ...

    with pytest.raises(ValueError, match="plain function"):
        scripted(on_event=listener)


async def test_cost_is_logged_and_the_reply_recorded(scripted, caplog, tmp_path):
    ctx, _ = scripted(["The parcel is in Lyon."], memory=tmp_path / "agent.db")
    response = await ctx.llm.complete(HELLO)
    with caplog.at_level(logging.INFO):
        ctx.logger.info("llm done", extra={"cost_usd": response.usage.cost_usd})
    await ctx.memory.record(response.content)
    await ctx.aclose()
    assert [(r.name, r.cost_usd) for r in caplog.records] == [("apollia.agent.default", 0.0)]
    later, _ = scripted(memory=tmp_path / "agent.db")
    assert [hit["content"] for hit in await later.memory.search("parcel")] == [response.content]


async def test_a_budget_spent_mid_stream_raises_and_stops_the_backend(scripted):
    class Watched(ScriptedBackend):
        stopped = False

        async def generate(self, request):
            try:
                async for event in super().generate(request):
                    yield event
            finally:
                self.stopped = True

    ctx, backend = scripted(Watched(["word " * 100]), budget=Budget(max_total_tokens=5))
    pieces = []
    with pytest.raises(BudgetExceeded, match="max_total_tokens"):
        async for piece in ctx.llm.stream(HELLO):
            pieces.append(piece)
    assert len(pieces) == 5 and backend.stopped


def test_the_meter_counts_down_and_knows_unknown_from_free():
    meter = BudgetMeter(Budget(max_steps=2, max_cost_usd=0))
    meter.begin_step()
    meter.charge(Usage(10, 5, cost_usd=0.0))
    meter.check()
    assert (meter.steps_remaining, meter.tool_calls_remaining, meter.wall_clock_remaining) == (1, None, None)
    meter.charge(Usage(cost_usd=0.01))
    with pytest.raises(BudgetExceeded, match="max_cost_usd=0 reached"):
        meter.check()
    meter.charge(Usage(cost_usd=None))
    with pytest.raises(BudgetExceeded, match="no known price"):
        meter.check()
    with pytest.raises(ValueError, match="max_steps"):
        Budget(max_steps=-1)


async def test_only_declared_secrets_are_read_and_none_is_in_an_error(scripted, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "sk-declared")
    monkeypatch.setenv("OTHER_KEY", "sk-undeclared")

    def fetch(ctx):
        raise ConnectionError(f"refused key {ctx.secrets.get('shop_key')}")

    ctx, backend = scripted([call("fetch"), "sorry"], tools=[fetch], secrets=("shop_key", "unset_key"))
    assert [ctx.secrets.get(k) for k in ("shop_key", "unset_key", "OTHER_KEY")] == ["sk-declared", None, None]
    assert ctx.secrets.has("shop_key") and not ctx.secrets.has("unset_key")
    await react(ctx, "s", "u")
    assert results(backend)[0]["content"].startswith("ConnectionError: refused key [secret]")


async def test_a_tool_gets_the_callers_own_objects(scripted):
    def add(ctx, item: str):
        ctx.deps.append(item)

    basket = []
    ctx, _ = scripted([call("add", item="tea"), "done"], tools=[add], deps=basket)
    await react(ctx, "s", "u")
    assert basket == ["tea"]


def test_react_and_memory_work_from_plain_code(tmp_path):
    def recall(ctx, key: str):
        return ctx.blocking.run(ctx.memory.recall(key))

    backend = ScriptedBackend([call("recall", key="locker"), "Number 48."])
    with Runtime(backends={"scripted": backend}) as runtime:
        with runtime.context(tools=[recall], memory=tmp_path / "m.db") as ctx:
            ctx.blocking.run(ctx.memory.remember("locker", "48"))
            assert runtime.blocking.run(react(ctx, "s", "u")) == "Number 48."
        assert ctx.closed and results(backend)[0]["content"] == "48"
        with pytest.raises(ValueError, match="async call"):
            runtime.blocking.run(react)
    with pytest.raises(ApolliaError, match="closed"):
        runtime.blocking.run(react(ctx, "s", "u"))


async def test_tools_can_be_called_directly(scripted):
    def halve(n: int):
        """Halve a number."""
        return {"half": n // 2} if n else 1 / n

    ctx, _ = scripted(tools=[halve], budget=Budget(max_tool_calls=2))
    assert ctx.tools.list_tools() == ["halve"]
    assert (await ctx.tools.describe("halve"))["description"] == "Halve a number."
    assert await ctx.tools.describe("other") is None
    assert await ctx.tools.call("halve", {"n": 4}) == {"half": 2}
    with pytest.raises(ToolError, match=r"(?s)tool execution failed: .*ZeroDivisionError"):
        await ctx.tools.call("halve", {"n": 0})
    with pytest.raises(ToolError, match="tool not found: 'other'"):
        await ctx.tools.call("other", {})
    assert ctx.tools.tool_call_count() == 2
    with pytest.raises(BudgetExceeded):
        await ctx.tools.call("halve", {"n": 4})


@agent(name="clerk", version="1.0", description="Answers.", secrets=("shop_key",), memory_namespace="desk")
class Clerk:
    @on_message
    async def reply(self, message, history, ctx):
        await ctx.memory.remember("last", message)
        response = await ctx.llm.complete([*history, {"role": "user", "content": message}])
        return f"{ctx.logger.name} {ctx.secrets.list_names()} {response.content}"


async def test_an_agent_class_gets_its_context_and_history(tmp_path):
    backend = ScriptedBackend(["one", "two"])
    async with Runtime(backends={"scripted": backend}) as runtime:
        async with AgentSession(runtime, Clerk, memory=tmp_path / "m.db") as session:
            first = await session.send("a")
            await session.send("b")
        assert first == "apollia.agent.clerk ['shop_key'] one"
        assert [m["content"] for m in backend.requests[1].messages] == ["a", first, "b"]
        assert session.ctx.closed
        assert await runtime.context(memory=tmp_path / "m.db", namespace="desk").memory.recall("last") == "b"
        with pytest.raises(ValueError, match="needs a memory database"):
            await run_agent(runtime, Clerk, "c")


async def test_a_handler_may_rename_its_arguments():
    @agent("echo", "1", "Echoes.")
    class Echo:
        @on_message
        async def reply(self, text, past, context):
            return text * 2

    async with Runtime() as runtime:
        assert await run_agent(runtime, Echo(), "ab") == "abab"


def test_a_wrong_declaration_fails_at_import():
    with pytest.raises(ValueError, match="exactly one @on_message"):
        agent("a", "1", "d")(type("Mute", (), {}))
    with pytest.raises(ValueError, match="async"):
        on_message(lambda self, message: message)
    with pytest.raises(ValueError, match="not one string"):
        agent("a", "1", "d", secrets="key")
