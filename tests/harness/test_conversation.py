import itertools
import json
import re
import stat
import subprocess
import sys

import pytest

from apollia_core import ApprovalNeeded, Conversation, ask_later, react, tool
from apollia_core.errors import CorruptFile, StepLimitReached
from apollia_core.harness.loop import compaction
from apollia_core.llm import messages
from tests.harness.script import assert_calls_keep_their_results, call, results

pytestmark = pytest.mark.anyio

OTHER_PROCESS = """
import sys
from apollia_core import Conversation, Runtime, react
from apollia_core.testing import ScriptedBackend

def refund(order: int):
    print("refunding", order)
    return "refunded"

history = Conversation.load(sys.argv[1])
with Runtime(backends={"script": ScriptedBackend(["Done."])}) as runtime:
    ctx = runtime.context(tools=[refund])
    runtime.blocking.run(react(ctx, "s", None, history=history, approve=lambda c: c.arguments["order"] == 1))
history.save(sys.argv[1])
"""


def look_up(rows: int = 1):
    return "\n".join(f"order {n} é" for n in range(rows))


@pytest.fixture
async def stopped(scripted):
    """A history that waits on two refunds, and the orders that were refunded."""
    refunded = []

    @tool(dangerous=True)
    def refund(order: int):
        refunded.append(order)

    ctx, _ = scripted([[call("refund", order=1), call("look_up"), call("refund", order=2)]])
    with pytest.raises(ApprovalNeeded, match="refund") as raised:
        await react(ctx, "s", "Refund both.", tools=[refund, look_up], approve=ask_later)
    return raised.value.history, refund, refunded


async def test_a_task_stops_at_an_approval_and_goes_on_in_another_process(stopped, tmp_path):
    history, _, refunded = stopped
    assert [asked.arguments for asked in history.pending] == [{"order": 1}, {"order": 2}] and not refunded
    history.save(path := tmp_path / "task.json")
    done = subprocess.run([sys.executable, "-c", OTHER_PROCESS, path], capture_output=True, text=True)
    assert done.stdout == "refunding 1\n", done.stderr
    history = Conversation.load(path)
    contents = [message["content"][:24] for message in history.messages[3:]]
    assert contents == ["refunded", "order 0 é", "not run: the user did no", "Done."]
    assert history.pending == [] and history.transcript == history.messages
    assert_calls_keep_their_results(history.messages)


async def test_each_waiting_call_runs_once_and_only_when_approved(stopped, scripted):
    history, refund, refunded = stopped
    ctx, backend = scripted(["Done."], tools=[refund])
    with pytest.raises(ValueError, match="approve="):
        await react(ctx, "s", None, history=history)
    with pytest.raises(ValueError, match="True or False"):
        await react(ctx, "s", None, history=history, approve=lambda asked: "yes")
    with pytest.raises(ApprovalNeeded):
        await react(
            ctx, "s", None, history=history, approve=lambda c: c.arguments["order"] == 2 or ask_later(c)
        )
    assert (refunded, len(history.pending), backend.requests) == ([2], 1, [])
    assert await react(ctx, "s", None, history=history, approve=lambda asked: True) == "Done."
    with pytest.raises(ValueError, match="no unfinished task"):
        await react(ctx, "s", None, history=history, approve=lambda asked: True)
    assert refunded == [2, 1]


async def test_a_new_message_drops_the_waiting_calls(stopped, scripted):
    history, refund, refunded = stopped
    ctx, backend = scripted(["Fine."], tools=[refund])
    await react(ctx, "s", "Never mind.", history=history, approve=lambda asked: True)
    assert (refunded, history.pending) == ([], []) and results(backend)[0]["content"].startswith("not run")


async def test_a_task_goes_on_after_its_step_limit(scripted):
    ctx, _ = scripted([call("look_up"), "Found."], tools=[look_up])
    history = Conversation()
    with pytest.raises(StepLimitReached):
        await react(ctx, "s", "u", history=history, max_steps=1)
    assert await react(ctx, "s", None, history=history) == "Found."


async def test_a_saved_conversation_is_whole_with_its_long_results(scripted, tmp_path):
    history = Conversation([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}])
    history.messages[1]["provider_state"] = {"seal": "x", "blocks": [{"signature": "y"}]}
    ctx, backend = scripted([call("look_up", rows=5000), "Many."], tools=[look_up])
    async with ctx:
        await react(ctx, "s", "u", history=history)
    history.save(path := tmp_path / "chat.json")
    loaded = Conversation.load(path)
    assert loaded == history and loaded.usage.completion_tokens == 2
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and list(tmp_path.iterdir()) == [path]

    old_path = re.search(r"are in (\S+);", results(backend)[0]["content"])[1]
    ctx, backend = scripted([call("read_output", path=old_path, search="order 2500 "), "There."])
    await react(ctx, "s", "And 2500?", history=loaded)
    assert results(backend)[-1]["content"] == "2501: order 2500 é"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda data: json.dumps(data)[:-9], "cannot be loaded"),
        (lambda data: "[]", "not a saved conversation"),
        (lambda data: json.dumps(data | {"format_version": 2}), "its format is 2"),
        (lambda data: json.dumps({"format_version": 1}), "has no 'messages'"),
        (lambda data: json.dumps(data | {"usage": 3}), "usage"),
        (lambda data: json.dumps(data | {"messages": [{"role": "cat"}]}), r"messages\[0\]"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, change, reason):
    (path := tmp_path / "chat.json").write_text(change(Conversation().to_dict()))
    with pytest.raises(CorruptFile, match=reason):
        Conversation.load(path)


def test_a_failed_save_keeps_the_older_file(tmp_path):
    Conversation().save(path := tmp_path / "chat.json")
    with pytest.raises(TypeError):
        Conversation([{"role": "user", "content": object()}]).save(path)
    assert Conversation.load(path) == Conversation()


async def test_a_turn_reads_no_earlier_message_unless_the_caller_changed_them(scripted, monkeypatch):
    read = []
    for module, name in ((messages, "_convert"), (compaction, "message_tokens")):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda m, *more, f=original: read.append(m) or f(m, *more))
    ctx, backend = scripted(itertools.repeat("Fine."))
    history = Conversation()
    for _ in range(100):
        await react(ctx, "s", "u", history=history)
    assert len(read) < 500
    history.messages[1] = {"role": "user", "content": [{"type": "text", "text": "edited"}]}
    await react(ctx, "s", "u", history=history)
    assert backend.requests[-1].messages[1]["content"] == "edited"
