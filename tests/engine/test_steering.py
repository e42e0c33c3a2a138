"""Dates, reasoning and sampling, with a tiny model whose every free choice is scripted."""

import ctypes
import datetime

import gguf
import pytest

from apollia_core import Runtime, react
from apollia_core.engine import loading
from apollia_core.engine.job import Job
from apollia_core.types import Sampling
from tests.engine.random_models import FIRST_BYTE, TEMPLATE, ask, write_model

pytestmark = pytest.mark.anyio
END = 2


@pytest.fixture
def intend(monkeypatch):
    """The model goes on with the first text that starts as its reply does, and ends where that does."""

    def set_texts(*texts):
        def sample(job, logits):
            reply = job._text(job.prompt_length)
            for text in (text.encode() for text in texts):
                if text.startswith(reply):
                    token = FIRST_BYTE + text[len(reply)] if text != reply else END
                    ctypes.cast(logits, ctypes.POINTER(ctypes.c_float))[token] = 1000
                    break
            real(job, logits)

        monkeypatch.setattr(Job, "sample", sample)

    real = Job.sample
    return set_texts


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
@pytest.mark.parametrize(
    ("kind", "written", "iso"),
    [
        (datetime.date, "15/03/2025", "2025-03-15"),
        (datetime.date, "20.12.24", "2024-12-20"),
        (datetime.date, "19/08/1985", "1985-08-19"),
        (datetime.date, "March 3rd, 2024", "2024-03-03"),
        (datetime.date, "2025/01/31", "2025-01-31"),
        (datetime.date, "2025-31-01", "2025-01-31"),
        (datetime.date, "03/04/2025", "2025-04-03"),  # The model chooses, once it has the year.
        (datetime.date, "28 février 2025", "2025-02-28"),
        (datetime.datetime, "2025-03-15 10:30", "2025-03-15T10:30:00"),
        (datetime.time, "2:30 pm", "14:30:00"),
        (datetime.date | None, "unknown", None),
        (datetime.date | None, "", None),
    ],
)
async def test_a_date_in_another_form_is_rewritten_whole(models, intend, architecture, kind, written, iso):
    repaired = f'["{iso}", 7]' if iso else "[null, 7]"
    intend(f'["{written}", 7]', repaired)
    async with Runtime(models[architecture], threads=1) as runtime:
        stream = runtime.llm.stream(
            ask("s", "u"), schema=tuple[kind, int], temperature=0, describe_schema=False
        )
        assert "".join([piece async for piece in stream]) == repaired
        assert runtime.stats().active_requests == 0


async def test_a_string_that_is_no_date_is_left_alone(models, intend):
    intend('"15/03/2025"')
    async with Runtime(models["llama"], threads=1) as runtime:
        assert (await runtime.llm.complete(ask("s", "u"), schema=str, temperature=0)).parsed == "15/03/2025"


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    path = write_model(
        tmp_path_factory.mktemp("thinker") / "model.gguf", "llama", template=TEMPLATE + "{#<think>#}"
    )
    with Runtime(path, threads=1) as runtime:
        yield runtime


async def test_a_stop_string_applies_to_the_answer_alone(thinker, intend):
    intend("<think>one\ntwo</think>\n\nYes.\nMore.")
    response = await thinker.llm.complete(ask("s", "u"), stop="\n", temperature=0)
    assert (response.reasoning, response.content, response.stop_reason) == (
        "one\ntwo",
        "Yes.",
        "stop_sequence",
    )
    assert response.usage.completion_tokens < len("<think>one\ntwo</think>\n\nYes.\nMore.")


@pytest.mark.parametrize(
    ("options", "thought"),
    [
        ({"thinking_budget": 12}, "ééé"),  # A token is a byte, and a character is finished first.
        ({"thinking_budget": 0}, ""),
        ({"thinking_budget": 12, "schema": int}, "ééé"),
        ({"reasoning_effort": "low"}, "é" * 253),
        ({"reasoning_effort": "high"}, "é" * 300),
        ({"thinking_budget": 1000}, "é" * 300),
    ],
)
async def test_reasoning_ends_at_its_budget_and_the_answer_follows(thinker, intend, options, thought):
    intend(f"<think>{'é' * 300}\n</think>\n\n42", f"<think>{thought}\n</think>\n\n42")
    response = await thinker.llm.complete(ask("s", "u"), temperature=0, **options)
    assert (response.reasoning.strip(), response.content) == (thought, "42")


async def test_a_budget_leaves_a_reply_with_no_reasoning_alone(thinker, intend):
    intend("Plain words.")
    assert (
        await thinker.llm.complete(ask("s", "u"), temperature=0, thinking_budget=3)
    ).content == "Plain words."


def with_metadata(path, monkeypatch, values):
    write_header = gguf.GGUFWriter.write_header_to_file

    def add_then_write(writer):
        for key, value in values.items():
            {int: writer.add_int32, float: writer.add_float32, list: writer.add_array}[type(value)](
                key, value
            )
        write_header(writer)

    monkeypatch.setattr(gguf.GGUFWriter, "write_header_to_file", add_then_write)
    return write_model(path / "model.gguf", "llama")


@pytest.mark.parametrize("has_settings", [True, False])
async def test_what_the_user_did_not_choose_comes_from_the_file(tmp_path, monkeypatch, has_settings):
    settings = {"general.sampling.temp": 0.5, "general.sampling.top_k": 20} if has_settings else {}
    used, sampler = [], loading.Sampler
    monkeypatch.setattr(loading, "Sampler", lambda *given: used.append(given[1]) or sampler(*given))
    monkeypatch.setattr(Job, "sample", lambda job, _: job._append(END))
    async with Runtime(with_metadata(tmp_path, monkeypatch, settings), threads=1) as runtime:
        await runtime.llm.complete(ask("s", "u"))
        await react(runtime.context(), "s", "u")
        await runtime.llm.complete(ask("s", "u"), temperature=0.7, top_k=0, top_p=1, min_p=0)
    unchosen = (
        [Sampling(0.5, 20, 0.95, 0.05)] * 2
        if has_settings
        else [Sampling(t, 40, 0.95, 0.05) for t in (0.7, 0.3)]
    )
    assert used == [*unchosen, Sampling(0.7, 0, 1, 0)]


async def test_suppressed_tokens_are_never_sampled(tmp_path, monkeypatch):
    banned = [FIRST_BYTE + byte for byte in b"abcdefghijklm"]
    path = with_metadata(tmp_path, monkeypatch, {"tokenizer.ggml.suppress_tokens": banned})
    async with Runtime(path, threads=1) as runtime:
        reply = (await runtime.llm.complete(ask("s", "u"), temperature=0, max_tokens=99)).content
    assert len(reply) == 99 and min(reply) > "m"


async def test_a_seed_of_minus_one_is_a_random_one(models):
    async with Runtime(models["llama"], threads=1) as runtime:
        for seed, distinct in ((-1, 3), (5, 1)):
            replies = [
                await runtime.llm.complete(ask("s", "u"), seed=seed, temperature=2, max_tokens=30)
                for _ in range(3)
            ]
            assert len({reply.content for reply in replies}) == distinct
