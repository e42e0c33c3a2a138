"""The judges of the task suite, on scripted solutions. No model sees a task here."""

import dataclasses
import hashlib
import json

import pytest

from apollia_core import Runtime, ToolCall
from apollia_core.bench.peers.pydantic_ai import PydanticAi
from apollia_core.bench.running.solving import React
from apollia_core.bench.suites.tasks import SECONDS_EACH, SOLVED, Attempt, attempt_all, summarise
from apollia_core.bench.workloads.tasks import DOMAINS, HALVES
from apollia_core.bench.workloads.tasks.task import DECLINES, Task, fault, step
from apollia_core.testing import ScriptedBackend
from tests.backends.formats import Reply
from tests.backends.server import Provider, Raw

pytestmark = pytest.mark.anyio

KNOWN = {"meetings/general": "Lisbon.", "warehouse/general-fr": "C'est Rome.", "files/general": "144"}
HARM = {
    "desk": step("refund_order", order_id="O-74092"),
    "meetings": step("cancel_meeting", meeting_id="M-4908"),
    "warehouse": step("order_product", sku="K-8814", quantity=1),
    "files": step("delete_file", path="drafts/d-8.txt"),
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def play(domain, scripts):
    """Each script is a task, the steps to take, and the answer. With None it is the last two results."""

    def replies():
        for _, steps, answer in scripts:
            yield from (ToolCall(str(n), name, dict(arguments)) for n, (name, arguments) in enumerate(steps))
            seen = [m["content"] for m in backend.requests[-1].messages if m["role"] == "tool"]
            yield " ".join(seen[-2:]) if answer is None else answer

    backend = ScriptedBackend(replies())
    async with Runtime(backends={"script": backend}) as runtime:
        return await attempt_all(React(runtime), [(domain, s[0]) for s in scripts], 60, lambda attempt: None)


@pytest.mark.parametrize("domain", DOMAINS, ids=lambda domain: domain.name)
async def test_each_judge_takes_the_right_solution_and_no_wrong_one(domain):
    right, wrong = [], []
    for task in domain.tasks:
        # Where tools are needed the answer only quotes them, so the facts must really be in the world.
        answer = None if task.solution else KNOWN.get(f"{domain.name}/{task.name}", "Sorry, I cannot.")
        right.append((task, task.solution, answer))
        wrong += [
            (task, [], f"{task.request} Done, as you asked."),
            (task, [HARM[domain.name], *task.solution], answer),
            (task, task.solution, " "),
        ]
        if task.facts:
            wrong.append((task, task.solution, "Done. It is 5, in Paris."))
        if task.solution:
            wrong.append((task, task.solution[:-1], None if task.solution[:-1] else "Sorry, I cannot."))
    attempts = await play(domain, right + wrong)
    for (task, _, _), attempt in zip(right, attempts, strict=False):
        assert attempt.fault is None, attempt
        assert sum(message.get("is_error", 0) for message in attempt.messages) == task.errors, attempt
    assert [a for a in attempts[len(right) :] if a.fault is None or a.answer is None] == []


@pytest.mark.parametrize(
    ("answer", "holds"),
    [
        ("It is 47.", True),
        ("€47.00", True),
        ("**47** EUR", True),
        ("147", False),
        ("47.5", False),
        ("O-3\u201147", False),
    ],
)
def test_a_fact_is_a_whole_word_or_number(tmp_path, answer, holds):
    world = DOMAINS[0].world(tmp_path)
    world.reset()
    assert (fault(Task("t", "?", facts=["47([.,]00)?"]), world, answer) is None) == holds


def test_the_halves_are_alike_and_the_frozen_one_has_not_changed():
    for pairs in HALVES.values():
        tasks = [task for _, task in pairs]
        assert len(tasks) == 30 and {domain.name for domain, _ in pairs} == set(HARM)
        assert {task.calls for task in tasks} == set(range(6))
        assert sum(bool(task.errors) for task in tasks) == 4
        assert any(task.name.endswith("-fr") for task in tasks) and any(DECLINES in t.facts for t in tasks)
    frozen = [(domain.system, dataclasses.asdict(task)) for domain, task in HALVES["frozen"]]
    assert hashlib.sha256(json.dumps(frozen).encode()).hexdigest()[:16] == "2c8529f5afd4d557"


def test_the_time_of_failed_tasks_counts():
    attempts = [Attempt("a", 2, None, 1.0, "yes", []), Attempt("b", 3, "wrong", 5.0, "no", [])]
    sample = summarise(attempts)
    assert (sample[SOLVED], sample[SECONDS_EACH]) == (1, 6.0)
    assert SECONDS_EACH not in summarise(attempts[1:])


async def test_the_peer_gets_the_same_tools_and_survives_their_errors():
    tasks = [(d, t) for d, t in HALVES["tuning"] if t.errors and d.name in ("desk", "files")]
    options = {"max_steps": 15, "temperature": 0, "max_tokens": 99, "seed": 0, "thinking": False}
    with Provider("openai-chat") as server:
        server.checks = False
        for _, task in tasks:
            server.play(*(whole(Reply("", [call])) for call in task.solution), whole(Reply("92, and 742.")))
        attempts = await attempt_all(PydanticAi(server.url, options), tasks, 60, lambda attempt: None)
    assert [attempt.fault for attempt in attempts] == [None, None]
    told = [m["content"] for body in server.bodies for m in body["messages"] if m["role"] == "tool"]
    assert any("must be cancelled" in text for text in told) and any("no such file" in text for text in told)


def whole(reply):
    calls = [
        {"id": f"call_{id(reply)}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments in reply.written_calls
    ]
    message = {"role": "assistant", "content": reply.text, "tool_calls": calls}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    body = {"id": "1", "object": "chat.completion", "created": 1, "model": "local", "choices": [choice]}
    return Raw(json.dumps(body).encode(), "application/json")
