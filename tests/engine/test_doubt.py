"""The real engine and vocabulary, with scores that the test sets for the reply's first tokens."""

import ctypes
import json

import numpy as np
import pytest

from apollia_core import Runtime
from apollia_core.engine import prompt
from apollia_core.engine.aids import Aids
from apollia_core.engine.job import Job

pytestmark = pytest.mark.anyio
ENOUGH = 12


def weather(city: str) -> str:
    """Say what the weather is."""


@pytest.fixture(scope="module")
def runtime(chat_model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prompt, "aids_for", lambda model: Aids(enough_conviction=ENOUGH))
        with Runtime(chat_model, context_length=1024) as runtime:
            yield runtime


def script(monkeypatch, reply, *, conviction, unsure_of=()):
    """Make a doubted job write `reply`. It is sure of every token but the `unsure_of`."""
    sample = Job.sample

    def scripted(job, logits):
        if job.doubt:
            pieces = job.vocabulary.pieces
            scores = np.ctypeslib.as_array(
                ctypes.cast(logits, ctypes.POINTER(ctypes.c_float)), (len(pieces),)
            )
            written = b"".join(pieces[token] for token in job.tokens[job.prompt_length :]).decode()
            rest = reply[len(written) :]
            token = job.vocabulary.tokenize(rest)[0] if rest else min(job.vocabulary.end_tokens)
            scores[:] = 0
            scores[token] = 30
            if written in ("", "<tool_call>["):
                scores[token] = conviction / 2
            elif pieces[token].decode() in unsure_of:
                scores[token] = 10  # against 49,151 rivals at 0
        sample(job, logits)

    monkeypatch.setattr(Job, "sample", scripted)


def calls(*cities):
    written = json.dumps([{"name": "weather", "arguments": {"city": city}} for city in cities])
    return f"<tool_call>{written}</tool_call>"


async def ask(runtime, question="Hello."):
    return await runtime.llm.chat("Be brief.", question, tools=[weather], temperature=0, max_tokens=60)


@pytest.mark.parametrize(("conviction", "unsure_of"), [(ENOUGH + 1, ["Paris"]), (ENOUGH - 1, [])])
async def test_one_sign_of_doubt_leaves_the_call(runtime, monkeypatch, conviction, unsure_of):
    script(monkeypatch, calls("London", "Paris"), conviction=conviction, unsure_of=unsure_of)
    response = await ask(runtime)
    assert [call.arguments["city"] for call in response.tool_calls] == ["London", "Paris"]


@pytest.mark.parametrize("guess", ["London", "Paris"])
async def test_both_signs_withdraw_every_call_for_an_answer_in_words(runtime, monkeypatch, guess):
    script(monkeypatch, calls("London", "Paris"), conviction=ENOUGH - 1, unsure_of=[guess])
    response = await ask(runtime, f"{guess}?")
    assert not response.tool_calls and not response.malformed_calls
    assert response.content and "<tool" not in response.content
    assert response.stop_reason in ("end_turn", "max_tokens")
    assert response.usage.cached_tokens < response.usage.prompt_tokens - 1
    assert runtime.stats().active_requests == 0


async def test_prose_is_never_withdrawn(runtime, monkeypatch):
    script(monkeypatch, "<b>London</b> is cold.", conviction=1, unsure_of=["London"])
    assert (await ask(runtime)).content == "<b>London</b> is cold."
