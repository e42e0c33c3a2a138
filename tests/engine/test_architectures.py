"""Reuse, pre-emption, forced tokens and drafts on each kind of model, against a cold, lone run's logits."""

import ctypes
import itertools
from collections import defaultdict
from functools import partial

import anyio
import numpy as np
import pytest

from apollia_core import Optimisations, Runtime
from apollia_core.engine import drafting, loading, sizes
from apollia_core.engine.job import Job
from apollia_core.engine.scheduler import Scheduler
from apollia_core.libllama import kernels
from tests.engine.random_models import (
    ARCHITECTURES,
    FIRST_BYTE,
    SIZE,
    ask,
    cold_logits,
    letters,
    write_model,
)

pytestmark = pytest.mark.anyio
TOLERANCE = 0.1  # Logits spread over about 15.
UNCUTTABLE = [name for name in ARCHITECTURES if name != "llama"]
GREEDY = {"temperature": 0}
# Like Qwen's, it drops the start of the assistant's turns once the user has spoken again.
FORGETFUL_TEMPLATE = """
{%- for m in messages %}{{ m.role }}:
{%- if m.role == "assistant" and not messages[-1].content.endswith("next") %}[hm]{% endif %}
{{- m.content }};{% endfor -%}
assistant:[hm]"""


class Logits:
    """Every row that the engine sampled from."""

    def __init__(self):
        self.rows = defaultdict(dict)

    def error(self, model):
        assert self.rows
        cold = cold_logits(model, [job.tokens for job in self.rows])
        return max(
            np.abs(row - expected[position]).max()
            for rows, expected in zip(self.rows.values(), cold, strict=True)
            for position, row in rows.items()
        )


@pytest.fixture
def logits(monkeypatch):
    seen, sample = Logits(), Job.sample

    def recording(job, address):
        seen.rows[job][len(job.tokens) - 1] = np.frombuffer(ctypes.string_at(address, 4 * SIZE), np.float32)
        sample(job, address)

    monkeypatch.setattr(Job, "sample", recording)
    return seen


@pytest.fixture
def few_states(monkeypatch):
    """As for a model of real size."""
    monkeypatch.setattr(sizes, "STATE_BYTES", 0)


def hold_back_until_queued(monkeypatch, count):
    """Tiny models would otherwise finish one request before the next has been written."""
    step = Scheduler.step

    def held(scheduler):
        if scheduler._stats.active_requests >= count or scheduler._stats.forward_passes:
            step(scheduler)

    monkeypatch.setattr(Scheduler, "step", held)


def evaluated(response):
    return response.usage.prompt_tokens - response.usage.cached_tokens


def says(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize("architecture", UNCUTTABLE)
async def test_a_second_conversation_starts_at_the_end_of_the_system_prompt(models, logits, architecture):
    async with Runtime(models[architecture], threads=1) as runtime:
        first, second = [
            await runtime.llm.complete(ask(letters(0, 300), user * 40), max_tokens=20) for user in "ab"
        ]
        assert runtime.stats().checkpoints > 0
    assert first.usage.cached_tokens == 0
    assert evaluated(second) == len("b" * 40 + ";assistant:")
    assert logits.error(models[architecture]) < TOLERANCE


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_cold_requests_evaluate_what_they_share_once(models, logits, monkeypatch, architecture):
    """The document ends where no template marks anything, and long before the first prompt does."""
    asked = [ask(letters(0, 100), letters(1, 400) + user * 200) for user in "abcdef"]
    async with Runtime(models[architecture], threads=1) as runtime:
        hold_back_until_queued(monkeypatch, len(asked))
        responses = await runtime.llm.complete_many(asked, max_tokens=6)
        stats = runtime.stats()
    own = len("a" * 200 + ";assistant:")
    assert stats.prefilled_tokens == responses[0].usage.prompt_tokens + 5 * own
    assert logits.error(models[architecture]) < TOLERANCE


@pytest.mark.parametrize("architecture", UNCUTTABLE)
async def test_a_branch_that_was_paid_for_twice_is_then_kept(models, logits, architecture):
    async with Runtime(models[architecture], threads=1) as runtime:
        for user in "abc":
            last = await runtime.llm.complete(ask("s", letters(1, 300) + user * 50), max_tokens=2)
    assert evaluated(last) == len("c" * 50 + ";assistant:")
    assert logits.error(models[architecture]) < TOLERANCE


@pytest.mark.usefixtures("few_states")
@pytest.mark.parametrize("architecture", UNCUTTABLE)
async def test_a_next_turn_reuses_the_reply_though_its_end_was_rewritten(models, logits, architecture):
    history, was_whole = ask(letters(0, 50), "go"), True
    async with Runtime(models[architecture], threads=1) as runtime:
        for turn, (length, dropped) in enumerate([(150, 0), (130, 3), (160, 12), (170, 0), (200, 1), (9, 0)]):
            response = await runtime.llm.complete(history, max_tokens=length, **GREEDY)
            if turn:
                assert evaluated(response) < len(";user:more;assistant:") + (3 if was_whole else 64)
            was_whole = not dropped
            history += [says("assistant", response.content[: length - dropped]), says("user", "more")]
    assert logits.error(models[architecture]) < TOLERANCE


@pytest.mark.usefixtures("few_states")
@pytest.mark.parametrize("architecture", ["qwen35", "gemma3"])
async def test_a_loop_keeps_its_start_for_when_the_template_drops_its_reasoning(
    tmp_path, logits, architecture
):
    model = write_model(tmp_path / "forgetful.gguf", architecture, template=FORGETFUL_TEMPLATE)
    history = ask(letters(0, 20), letters(1, 100))
    async with Runtime(model, threads=1) as runtime:
        for step in range(9):
            response = await runtime.llm.complete(history, max_tokens=4, **GREEDY)
            if step:
                assert evaluated(response) < 200
            else:
                start = response.usage.prompt_tokens
            call = {"id": f"c{step}", "type": "function", "function": {"name": "look", "arguments": {}}}
            history += [
                {"role": "assistant", "content": response.content, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": call["id"], "content": "ok"},
            ]
        response = await runtime.llm.complete([*history, says("user", "next")], max_tokens=4)
    assert start - 20 < response.usage.cached_tokens < start
    assert logits.error(model) < TOLERANCE


@pytest.mark.usefixtures("few_states")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_pre_empted_and_forced_replies_match_and_leave_every_cell_usable(
    models, logits, monkeypatch, architecture
):
    word = {"type": "string", "pattern": "^[a-z]{25}$"}
    schema = {"type": "object", "properties": {letters(n, 5 + 7 * n): word for n in range(4)}}
    schema["required"] = list(schema["properties"])
    asked = [ask(letters(n % 2, 90), letters(100 + n, 5 + 3 * n)) for n in range(14)]
    async with Runtime(models[architecture], cache_tokens=512, threads=1) as runtime:
        hold_back_until_queued(monkeypatch, len(asked))
        responses = await runtime.llm.complete_many(asked, schema=schema, describe_schema=False, seed=1)
        stats = runtime.stats()
        whole = await runtime.llm.complete(ask("t", letters(9, 470)), **GREEDY)
    assert sum(r.usage.prompt_tokens + r.usage.completion_tokens for r in responses) > 3 * 512
    assert stats.preemptions > 0
    assert stats.forced_tokens > 14 * 60
    assert stats.cached_tokens > 4 * 90
    assert whole.usage.prompt_tokens + whole.usage.completion_tokens == 512
    assert logits.error(models[architecture]) < TOLERANCE


@pytest.mark.parametrize("architecture", UNCUTTABLE)
async def test_a_request_that_stepped_aside_evaluates_nothing_again(
    models, logits, monkeypatch, architecture
):
    monkeypatch.setattr(loading, "UNREAD_BYTES", 4)
    optimisations = Optimisations(drafting=False)
    async with Runtime(models[architecture], threads=1, optimisations=optimisations) as runtime:
        stream = runtime.llm.stream(ask("s", letters(0, 50)), max_tokens=60, **GREEDY)
        async for _ in stream:
            await anyio.sleep(0.01)
        assert runtime.stats().evaluated_tokens == stream.response.usage.prompt_tokens + 59
    assert logits.error(models[architecture]) < TOLERANCE


@pytest.mark.parametrize("sharing", [True, False])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_a_draft_can_be_rejected_at_every_position(models, logits, monkeypatch, architecture, sharing):
    messages, length = ask("s", letters(0, 40)), 120
    async with Runtime(
        models[architecture], threads=1, optimisations=Optimisations(drafting=False)
    ) as runtime:
        plain = await runtime.llm.complete(messages, max_tokens=length, **GREEDY)
        assert runtime.stats().drafting == "off"
    truth, wrong_at, rejections = (
        [FIRST_BYTE + b for b in plain.content.encode()],
        itertools.cycle(range(7)),
        [],
    )

    def draft(_drafter, tokens, _guesses, _least_chance, limit, _likely):
        guess, position = truth[len(tokens) - plain.usage.prompt_tokens :][: min(6, limit)], next(wrong_at)
        if position < len(guess):
            guess[position] = FIRST_BYTE + ord("!")
            rejections.append(position)
        return guess

    monkeypatch.setattr(drafting.Drafter, "draft", draft)
    optimisations = Optimisations(prefix_sharing=sharing)
    async with Runtime(models[architecture], threads=1, optimisations=optimisations) as runtime:
        await runtime.llm.complete(messages, max_tokens=length, **GREEDY)
        stats = runtime.stats()
    assert stats.drafting == ("on" if architecture in ("llama", "gemma3") else "lone requests")
    assert set(rejections) == set(range(6))
    assert stats.forward_passes < length * 0.6
    assert (stats.cache_tokens_used > 0) == sharing
    assert logits.error(models[architecture]) < TOLERANCE


@pytest.mark.usefixtures("few_states")
async def test_mamba_streams_keep_consecutive_ids_as_others_come_and_go(models, logits, monkeypatch):
    """llama.cpp reads the weights again wherever the ids in a batch are not consecutive."""
    passes, evaluate = [], Scheduler._evaluate

    def recording(scheduler, shares, **kind):
        passes.append([scheduler._running[share.job].id for share in shares])
        evaluate(scheduler, shares, **kind)

    monkeypatch.setattr(Scheduler, "_evaluate", recording)
    hold_back_until_queued(monkeypatch, 20)
    async with Runtime(models["mamba"], threads=1) as runtime, anyio.create_task_group() as tasks:
        for n in range(20):
            tasks.start_soon(
                partial(runtime.llm.complete, ask("s", f"{n}"), max_tokens=20 + n * 7 % 30, **GREEDY)
            )
    assert max(map(len, passes)) == runtime.stats().max_running == 8
    assert sum(ids != list(range(len(ids))) for ids in passes) <= 1  # The first prompts fill a batch.
    assert logits.error(models["mamba"]) < TOLERANCE


@pytest.mark.parametrize("architecture", UNCUTTABLE)
async def test_a_new_runtime_reads_a_checkpoint_from_disk(models, logits, tmp_path, architecture):
    cached = []
    for system, user in [(letters(0, 400), "a"), (letters(0, 400), "b"), (letters(0, 390), "c")]:
        async with Runtime(models[architecture], threads=1, prefix_cache_dir=tmp_path) as runtime:
            cached.append(
                (await runtime.llm.complete(ask(system, user * 30), max_tokens=20)).usage.cached_tokens
            )
    assert cached == [0, len(f"^system:{letters(0, 400)};user:"), 0]
    assert logits.error(models[architecture]) < TOLERANCE


@pytest.mark.parametrize("architecture", UNCUTTABLE)
async def test_our_kernels_agree_on_quantised_weights(tmp_path, logits, architecture, monkeypatch):
    monkeypatch.setattr(kernels, "_needs_race", lambda hook: False)  # Under a sanitizer ours would lose it.
    model = write_model(tmp_path / "q8.gguf", architecture, quantised=True)
    async with Runtime(model, threads=1, gpu_layers=0) as runtime:
        await runtime.llm.complete_many([ask("s", letters(n, 30)) for n in range(5)], max_tokens=30, **GREEDY)
        assert runtime.stats().kernel_share or not kernels.new_hook(threads=1).multiplies
    assert logits.error(model) < 10 * TOLERANCE  # Both round activations to 8 bits, each in its own way.
