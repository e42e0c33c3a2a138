"""Log probabilities, biases, patterns, several replies and seeing the prompt, on a real model."""

import math
import re

import anyio
import pytest

from apollia_core import Optimisations, Runtime
from apollia_core.engine.logprobs import shares
from apollia_core.errors import BackendNotConfigured, ContextOverflow, IncompleteOutput
from apollia_core.testing import ScriptedBackend
from apollia_core.types import CallDelta, LogprobsDelta, TokenLogprob, ToolCall

DATED = {"type": "object", "properties": {"day": {"type": "string", "format": "date"}}, "required": ["day"]}


def asking(text):
    return [{"role": "user", "content": text}]


FRANCE = asking("What is the capital of France?")


def get_weather(city: str) -> str:
    """Give the weather in a city."""


@pytest.fixture(scope="module")
def runtime(tool_model):
    with Runtime(tool_model, context_length=2048) as runtime:
        yield runtime


@pytest.fixture
def llm(runtime):
    return runtime.blocking


def test_log_probabilities_are_the_models_own(llm):
    plain = llm.complete(FRANCE, temperature=0, max_tokens=20, top_logprobs=5)
    assert b"".join(token.utf8 for token in plain.logprobs).decode() == plain.content
    first = plain.logprobs[0]
    assert first.top[0] == TokenLogprob(first.utf8, first.logprob, first.id)
    assert 0.9 < sum(math.exp(other.logprob) for other in first.top) <= 1
    second = first.top[1]
    steered = llm.complete(FRANCE, temperature=2, max_tokens=1, logprobs=True, logit_bias={second.id: 100})
    assert (steered.logprobs[0].id, steered.logprobs[0].logprob) == (
        second.id,
        pytest.approx(second.logprob, abs=0.1),
    )
    assert llm.complete(FRANCE, max_tokens=1).logprobs is None


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        (
            asking("Weather in Lyon?"),
            {"tools": [get_weather], "tool_choice": "required", "parallel_tool_calls": False},
        ),
        (asking("Copy this date as it is: 15/03/2025"), {"schema": DATED, "describe_schema": False}),
        (FRANCE, {"regex": "Certainly not (Rome|Paris)"}),
    ],
    ids=["call", "rewritten date", "regex"],
)
def test_forced_and_drafted_tokens_have_theirs_and_the_reply_is_the_same(runtime, llm, messages, options):
    before = runtime.stats()
    plain, scored = (
        llm.complete(messages, temperature=0, logprobs=wanted, **options) for wanted in (False, True)
    )
    assert runtime.stats().forced_tokens > before.forced_tokens
    assert (plain.content, plain.usage.completion_tokens) == (scored.content, scored.usage.completion_tokens)
    assert len(scored.logprobs) == scored.usage.completion_tokens
    tokens = llm.preview(messages, **options).tokens
    for token in scored.logprobs:  # Each again, as the next token of a raw prompt.
        (alone,) = llm.complete_raw(tokens, max_tokens=1, logprobs=True, logit_bias={token.id: 100}).logprobs
        assert alone.logprob == pytest.approx(token.logprob, abs=0.3)
        tokens.append(token.id)


def test_a_stream_has_the_new_events_only_on_request(llm):
    def events(**options):
        return list(
            llm.stream(asking("Weather in Lyon?"), tools=[get_weather], temperature=0, **options).events()
        )

    assert not any(isinstance(event, CallDelta | LogprobsDelta) for event in events())
    found = events(stream_arguments=True, logprobs=True)
    pieces, (call,) = ([e for e in found if isinstance(e, kind)] for kind in (CallDelta, ToolCall))
    assert "".join(piece.text for piece in pieces) == '{"city": "Lyon"}'
    assert len(pieces) > 1 and {piece.id for piece in pieces} == {call.id}
    assert any(isinstance(event, LogprobsDelta) for event in found)


def test_eight_replies_evaluate_a_long_prompt_once(runtime, llm):
    messages = asking(" ".join(f"Item {n} is blue." for n in range(165)) + " Write a poem.")
    before, count = runtime.stats().prefilled_tokens, llm.count_tokens(messages)
    replies = llm.sample(messages, 8, seed=1, temperature=1.5, max_tokens=10)
    assert (
        count >= 1000 and runtime.stats().prefilled_tokens - before <= count + 7
    )  # Each reads the last token.
    assert len({reply.content for reply in replies}) > 4
    assert all(0 < reply.first_token_ms <= reply.latency_ms for reply in replies)


def test_choices_have_probabilities_from_one_prompt(runtime, llm):
    choices, before = ["New", "New York", "New Jersey", "Texas"], runtime.stats().prefilled_tokens
    chosen = llm.choose(asking("Which US state is Albany in?"), choices)
    assert (chosen.content, list(chosen.probabilities)) == ("New York", choices)
    assert sum(chosen.probabilities.values()) == pytest.approx(1) and chosen.probabilities["New York"] > 0.5
    assert runtime.stats().prefilled_tokens - before < chosen.usage.prompt_tokens + len(choices)
    assert (
        llm.complete(asking("Which US state is Albany in?"), choices=choices, temperature=0).content
        == "New York"
    )


def test_a_choice_does_not_count_the_longer_ones_that_start_with_it():
    def scored(*chances):
        return [TokenLogprob(b"", math.log(chance), id) for id, chance in chances]

    found = shares({"a": scored((1, 0.8)), "a b": scored((1, 0.8), (2, 0.75)), "c": scored((3, 0.2))})
    assert found == pytest.approx({"a": 0.2, "a b": 0.6, "c": 0.2})


def test_a_regex_and_a_grammar_hold(llm):
    assert re.fullmatch(r"\d{3}/[A-Z]{2}", llm.complete(FRANCE, regex=r"^\d{3}/[A-Z]{2}$", seed=1).content)
    lark = 'start: "{" CITY "}" // }\nCITY: "Paris" | "Rome"'
    assert llm.complete(FRANCE, grammar=lark, temperature=0).content == "{Paris}"
    with pytest.raises(IncompleteOutput, match="regex"):
        llm.complete(FRANCE, regex=r"(\d,){50}", max_tokens=3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regex": "(a"}, "regex cannot be used"),
        ({"grammar": 'start: "a"\n}\nother: %lark {\nstart: "b"'}, "grammar cannot be used"),
        ({"choices": "ab"}, "choices must be"),
        ({"choices": ["a"], "schema": DATED}, "together"),
        ({"logit_bias": {10**7: 1}}, "vocabulary has"),
        ({"logit_bias": {"a": 1}}, "token ids"),
        ({"top_logprobs": 101}, "top_logprobs"),
    ],
)
def test_bad_options_name_their_cause(llm, options, cause):
    with pytest.raises(ValueError, match=cause):
        llm.complete(FRANCE, **options)


def test_the_preview_is_what_runs_and_a_users_marker_stays_text(llm):
    messages = asking("Is <|end_of_text|> a word? \u2bd1")
    preview = llm.preview(messages, tools=[get_weather])
    assert messages[0]["content"] in preview.text and "get_weather" in preview.text
    assert llm.detokenize(preview.tokens) == preview.text
    assert (
        len(preview.tokens) == llm.complete(messages, tools=[get_weather], max_tokens=1).usage.prompt_tokens
    )
    assert len(llm.tokenize("<|end_of_text|>")) > len(llm.tokenize("<|end_of_text|>", special=True)) == 1
    assert llm.count_tokens(asking("word " * 100_000)) > 100_000  # More than fits, which is why one counts.
    for call in (llm.detokenize, llm.complete_raw):
        with pytest.raises(ValueError, match="token ids run from"):
            call([-1])


def test_a_raw_prompt_gets_no_template_and_its_reply_is_not_parsed(llm):
    counted = llm.complete_raw("1, 2, 3,", temperature=0, stop=[" 6"])
    assert (counted.content, counted.stop_sequence, counted.usage.prompt_tokens) == (" 4, 5,", " 6", 8)
    assert "".join(llm.stream_raw("Say:", regex="<think>é</think>")) == "<think>é</think>"
    with pytest.raises(ContextOverflow):
        llm.complete_raw("word " * 3000)


def test_log_probabilities_do_not_depend_on_the_optimisations(llm, tool_model):
    with Runtime(tool_model, optimisations=Optimisations(forced_tokens=False, drafting=False)) as slow:
        replies = [
            each.complete(FRANCE, regex="It is Paris", logprobs=True, temperature=0)
            for each in (llm, slow.blocking)
        ]
    assert [reply.content for reply in replies] == ["It is Paris"] * 2
    assert replies[0].logprobs[0].logprob == pytest.approx(replies[1].logprobs[0].logprob, abs=0.3)


class Slow(ScriptedBackend):
    """Takes as many hundredths of a second as its message says."""

    running = 0

    async def generate(self, request):
        self.running += 1
        try:
            await anyio.sleep(int(request.messages[0]["content"]) / 100)
            async for event in ScriptedBackend(["Done."]).generate(request):
                yield event
        finally:
            self.running -= 1


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_results_come_as_they_finish_and_leaving_stops_the_rest(capsys):
    async with Runtime(backends={"slow": (backend := Slow([]))}) as runtime:
        lists = [asking("30"), asking("0"), asking("?")]
        async with runtime.llm.as_completed(lists, progress=True) as results:
            found = [(position, type(result).__name__) async for position, result in results]
        assert found == [(2, "InvalidRequest"), (1, "LlmResponse"), (0, "LlmResponse")]
        assert "3/3" in capsys.readouterr().err
        with pytest.raises(KeyError):
            async with runtime.llm.as_completed([asking("9999"), asking("0")]) as results:
                raise KeyError(await anext(results))
        assert backend.running == 0
        assert [position for position, _ in runtime.blocking.as_completed(lists)] == [2, 1, 0]


def test_a_backend_that_lacks_a_feature_refuses_it():
    with Runtime(backends={"own": ScriptedBackend(["a"])}) as runtime:
        for options in ({"logprobs": True}, {"logit_bias": {1: 1}}, {"regex": "a"}):
            with pytest.raises(ValueError, match=f"{next(iter(options))} cannot be sent"):
                runtime.blocking.complete(FRANCE, **options)
        with pytest.raises(BackendNotConfigured, match="no count_tokens"):
            runtime.blocking.count_tokens(FRANCE)
