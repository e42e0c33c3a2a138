from dataclasses import dataclass, replace
from pathlib import Path

import anyio
import jsonschema
import pytest

from apollia_core.bench import contest
from apollia_core.bench.peers.constraint import Markup, call_schema
from apollia_core.bench.peers.llama_class import LlamaClass
from apollia_core.bench.peers.llama_server import CONCURRENT_SWEEP, LlamaServer
from apollia_core.bench.report.results import OURS, Report, Settings, Skipped
from apollia_core.bench.running.systems import GENERATED, Ours, Outcome, Setup
from apollia_core.bench.suites.fleet import COLD, WARM, answer
from apollia_core.bench.workloads.fleet_tasks import TASKS
from apollia_core.machine import default_threads
from apollia_core.types import Stats, ToolCall

SETUP = Setup(Path("model.gguf"), threads=1)


@dataclass
class Peer:
    name: str


def test_a_sweep_repeats_only_the_best_of_each_phase_and_abandons_only_the_last():
    seconds = {OURS: (1, 1), "quick start": (2, 6), "quick later": (9, 3), "slow": (5, 8)}
    runs = []

    def run(system, setup, limit):
        runs.append((system.name, limit))
        if system.name not in seconds:
            raise Skipped("not found")
        cold, warm = seconds[system.name]
        if system.name != OURS:
            assert (setup.cache_tokens, setup.request_tokens) == (4096, 1280)
        if limit and warm > limit:
            return Outcome({COLD: cold}, abandoned=True)
        answers = ["a", "b" if cold < 9 else "c"]
        return Outcome(
            {COLD: cold, WARM: warm, GENERATED: 100 + 5 * cold},
            answers=answers,
            request_tokens=1100,
            stats=Stats(cache_tokens=4096),
        )

    report = Report("fleet", Settings(repeats=2))
    peers = [Peer(name) for name in ("quick start", "quick later", "slow", "absent")]
    contest.hold(report, "case", SETUP, peers, run, phases=(COLD, WARM), abandon=True)

    sweep = [(OURS, None), ("quick start", None), ("quick later", 6), ("slow", 3), ("absent", 3)]
    assert runs == [*sweep, (OURS, None), ("quick start", None), ("quick later", None)]
    assert report.find("case", "slow", COLD).values == [5]
    assert any("slow: warm abandoned" in note for note in report.notes)
    assert [note.split(":")[0] for note in report.notes if "longer replies" in note] == ["case, quick later"]
    assert report.skipped == {"absent": "not found"}
    assert report.find("case", "quick later", contest.SAME_ANSWERS).median == 1


def test_peers_run_only_when_asked_for_and_a_missing_one_says_so(monkeypatch):
    monkeypatch.setenv("PATH", "")
    report = Report("fleet")
    assert contest.PeerChoice().select(report, CONCURRENT_SWEEP, 8) == []
    chosen = contest.PeerChoice(["Llama", "* defaults"], ["-np 3"]).select(report, CONCURRENT_SWEEP, 8)
    assert [peer.name for peer in chosen] == ["llama-server defaults", "Llama", "llama-server -np 3"]
    with pytest.raises(Skipped, match="not found"), chosen[0].start(SETUP):
        pass


def test_a_server_that_dies_is_skipped_with_its_last_words(tmp_path):
    program = tmp_path / "llama-server"
    program.write_text("#!/bin/sh\necho out of memory\n")
    program.chmod(0o700)
    with pytest.raises(Skipped, match="out of memory"), LlamaServer(program, "").start(SETUP):
        pass


def test_every_expected_call_fits_its_schema_and_no_other_task():
    for task in TASKS:
        [tool] = [tool for tool in task.toolset.tools if tool.name == task.tool]
        values = ["Any title" if value is ... else value for value in task.values]
        arguments = dict(zip(tool.input_schema["properties"], values, strict=False))
        jsonschema.validate({"name": task.tool, "arguments": arguments}, call_schema([tool], Markup()))
        assert [other for other in TASKS if other.is_answered_by(ToolCall("1", task.tool, arguments))] == [
            task
        ]


@pytest.mark.parametrize("bare_calls", [False, True])
def test_a_peer_gets_our_prompt_and_writes_a_call_of_the_same_form(chat_model, bare_calls):
    setup = Setup(chat_model, default_threads(), bare_calls=bare_calls, cache_tokens=1024)
    toolset = TASKS[0].toolset
    task = replace(TASKS[0], toolset=replace(toolset, tools=toolset.tools[:1]))

    async def reply(system):
        with system.start(setup) as running:
            async with running.open().runtime as runtime:
                return (await answer(runtime.llm, [task], in_flight=1))[0]

    ours, theirs = anyio.run(reply, Ours()), anyio.run(reply, LlamaClass())
    [call] = theirs.tool_calls
    jsonschema.validate(call.arguments, toolset.tools[0].input_schema)
    if bare_calls:
        assert theirs.usage.prompt_tokens > ours.usage.prompt_tokens
    else:
        assert theirs.usage.prompt_tokens == ours.usage.prompt_tokens
