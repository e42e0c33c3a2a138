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
UNSURE = 1.2  # the doubt of a token that the script is unsure of


def weather(city: str, unit: str = "celsius") -> str:
    """Say what the weather is."""


@pytest.fixture(scope="module")
def runtime(chat_model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prompt, "aids_for", lambda model: Aids(enough_conviction=ENOUGH))
        with Runtime(chat_model, context_length=1024) as runtime:
            yield runtime


def script(monkeypatch, reply, *, conviction, unsure_of=(), then=None):
    """Make a doubted job write `reply`, and any other `then`. It is sure of all but the `unsure_of`."""
    sample = Job.sample

    def scripted(job, logits):
        if text := reply if job.doubt else then:
            pieces = job.vocabulary.pieces
            scores = np.ctypeslib.as_array(
                ctypes.cast(logits, ctypes.POINTER(ctypes.c_float)), (len(pieces),)
            )
            written = b"".join(pieces[token] for token in job.tokens[job.prompt_length :]).decode()
            rest = text[len(written) :]
            token = job.vocabulary.tokenize(rest)[0] if rest else min(job.vocabulary.end_tokens)
            scores[:] = 0
            scores[token] = 30
            if job.doubt and written in ("", "<tool_call>["):
                scores[token] = conviction / 2
            elif pieces[token].decode() in unsure_of:
                scores[token] = 10  # against 49,151 rivals at 0
        sample(job, logits)

    monkeypatch.setattr(Job, "sample", scripted)


def calls(*cities):
    written = json.dumps(
        [{"name": "weather", "arguments": {"city": city}} for city in cities], ensure_ascii=False
    )
    return f"<tool_call>{written}</tool_call>"


async def ask(runtime, question="Hello.", max_tokens=60, **options):
    options |= {"tools": [weather], "temperature": 0, "max_tokens": max_tokens}
    return await runtime.llm.chat("Be brief.", question, **options)


@pytest.mark.parametrize(("conviction", "unsure_of"), [(ENOUGH + 4 * UNSURE, ["London"]), (ENOUGH - 1, [])])
async def test_one_sign_of_doubt_leaves_the_call(runtime, monkeypatch, conviction, unsure_of):
    script(monkeypatch, calls("London", "Paris"), conviction=conviction, unsure_of=unsure_of)
    response = await ask(runtime)
    assert [call.arguments["city"] for call in response.tool_calls] == ["London", "Paris"]


async def test_both_signs_withdraw_every_call_for_an_answer_in_words(runtime, monkeypatch):
    script(monkeypatch, calls("London", "Paris"), conviction=ENOUGH + 2 * UNSURE, unsure_of=["London"])
    response = await ask(runtime, "Who wrote Hamlet?")
    assert not response.tool_calls and not response.malformed_calls
    assert response.content and "<tool" not in response.content
    assert response.stop_reason in ("end_turn", "max_tokens")
    assert response.usage.cached_tokens < response.usage.prompt_tokens - 1
    assert runtime.stats().active_requests == 0


async def test_prose_is_never_withdrawn(runtime, monkeypatch):
    script(monkeypatch, "<b>London</b> is cold.", conviction=1, unsure_of=["London"])
    assert (await ask(runtime)).content == "<b>London</b> is cold."


async def test_the_caller_gets_the_calls_without_their_guesses(runtime, monkeypatch):
    reply = calls("Orléans", "Paris").replace('ans"', 'ans", "unit": "kelvin"')
    script(monkeypatch, reply, conviction=ENOUGH + 2 * UNSURE, unsure_of=["kel"])
    response = await ask(runtime, "Is it cold in Orléans?")
    assert [call.arguments for call in response.tool_calls] == [{"city": "Orléans"}, {"city": "Paris"}]
    assert response.stop_reason == "tool_use"


async def test_a_guess_that_runs_on_is_withdrawn_early(runtime, monkeypatch):
    script(monkeypatch, calls("London", *["Paris"] * 50), conviction=1, unsure_of=["London"], then="No.")
    before = runtime.stats().generated_tokens
    assert (await ask(runtime, max_tokens=None)).content == "No."
    assert runtime.stats().generated_tokens - before < 60


async def test_a_call_that_is_cut_off_says_so(runtime, monkeypatch):
    script(monkeypatch, calls("London " * 40), conviction=1, unsure_of=["London"])
    response = await ask(runtime, max_tokens=30)
    assert (response.stop_reason, response.tool_calls, len(response.malformed_calls)) == ("max_tokens", [], 1)


@pytest.mark.parametrize(
    ("stop", "content", "reason"), [("!", "No. ", "end_turn"), (".", "No", "stop_sequence")]
)
async def test_words_end_at_a_mimicked_marker_or_the_callers_stop(
    runtime, monkeypatch, stop, content, reason
):
    script(monkeypatch, calls("London"), conviction=1, unsure_of=["London"], then="No. <tool call> weather")
    response = await ask(runtime, stop=stop)
    assert (response.content, response.stop_reason) == (content, reason)
