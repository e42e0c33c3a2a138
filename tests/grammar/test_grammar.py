import datetime
import json
import logging
import random
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apollia_core.errors import BackendError
from apollia_core.schemas.validation import check_call
from apollia_core.toolcalls import DIALECTS
from apollia_core.toolcalls.writing import write_calls
from apollia_core.types import ToolCall, ToolSpec
from tests.grammar.bench import HERMES, Bench, tool
from tests.toolcalls import upstream
from tests.toolcalls.replies import parse
from tests.toolcalls.strategies import SYNTAX_IDS, SYNTAXES


class Stop(pydantic.BaseModel):
    at: Annotated[str, pydantic.Field(max_length=1_000_000)]
    then: "Stop | None" = None


class Trip(pydantic.BaseModel):
    first: Stop
    legs: Annotated[list[int], pydantic.Field(min_length=1, max_length=3)] = [1]
    mode: Literal["boat", "bus", 3]
    note: str | None = None
    seats: Annotated[int, pydantic.Field(ge=1, le=9)] = 1
    tags: dict[str, float] = {}
    urgent: bool = False


TOOLS = [
    ToolSpec("trip.plan", "", Trip.model_json_schema()),
    tool("trip"),
    tool("say", text={"type": "string"}),
]
TRIP = {
    "first": {"at": "quai é", "then": {"at": ""}},
    "legs": [1, -2],
    "mode": "bus",
    "note": 'a "b"\n<c>',
    "tags": {"km": 2.5},
    "urgent": True,
}
SAY = ToolCall("a1b2c3d4e", "say", {"text": "hi"})
CALLS = [ToolCall("a1b2c3d4e", "trip.plan", TRIP), ToolCall("a1b2c3d4e", "trip", {}), SAY]
HERMES_SAY = write_calls(HERMES.syntaxes[0], [SAY])


class WithTools(Bench):
    def start(self, dialect=HERMES, tools=TOOLS, prompt=None, **options):
        return super().start(dialect, tools, prompt, **options)


@pytest.fixture(scope="module")
def bench(small_vocabulary):
    return WithTools(small_vocabulary)


@pytest.mark.parametrize(("dialect", "syntax"), SYNTAXES, ids=SYNTAX_IDS)
def test_a_grammar_takes_calls_as_history_writes_them_and_no_wrong_ones(bench, dialect, syntax):
    dialect = dialect.preferring(syntax)
    wrong = [TRIP | {"mode": "car"}, TRIP | {"seats": 10}, TRIP | {"legs": []}, {"mode": "bus"}]
    for choice in ("auto", "required"):
        for written in [[call] for call in CALLS] + [CALLS] * (syntax.separator is not None):
            assert bench.accepts(write_calls(syntax, written), dialect, tool_choice=choice), written
        for arguments in wrong:
            output = write_calls(syntax, [ToolCall("a1b2c3d4e", "trip.plan", arguments)])
            assert not bench.accepts(output, dialect, tool_choice=choice), output
    unknown = write_calls(syntax, [ToolCall("a1b2c3d4e", "other", {})])
    assert not bench.accepts(unknown, dialect, tool_choice="required")
    assert bench.accepts("Plain words: 1 < 2, [a] and {b}.", dialect)
    assert not bench.accepts("Plain words.", dialect, tool_choice="required")


@pytest.mark.parametrize(("dialect", "syntax"), SYNTAXES, ids=SYNTAX_IDS)
def test_what_a_grammar_accepts_is_parsed_into_calls_that_fit(bench, dialect, syntax):
    endings = [syntax.parameter.partition("$value")[2] or syntax.quote]

    @settings(max_examples=6)
    @given(st.integers(0, 1 << 32))
    def check(seed):
        constraint = bench.start(dialect.preferring(syntax), tool_choice="required")
        text = bench.wander(random.Random(seed), constraint, endings)
        reply = parse(dialect, text, TOOLS)
        assert reply.calls and not reply.malformed and not reply.text.strip(), text
        assert [check_call(ToolCall("", *call), TOOLS) for call in reply.calls] == [None] * len(reply.calls)

    check()


@pytest.mark.parametrize(
    ("name", "dialect", "start"),
    [
        ("qwen35", "qwen3_xml", "<tool_call>\n<function=say>\n<parameter=text"),
        ("gemma-4", "gemma", "<|tool_call>call:say{text:"),
        ("llama-spm", "hermes", '<tool_call>\n{"name": "say", "arguments": {"text":'),
    ],
)
def test_scaffolding_is_drafted_in_the_vocabularys_own_tokens(name, dialect, start):
    bench, dialect = WithTools(upstream.vocabulary(name)), DIALECTS[dialect]
    output = write_calls(dialect.syntaxes[0], [SAY])
    forced = bench.start(dialect, tool_choice="say").likely([])
    assert bench.text(forced).startswith(start)
    assert forced == bench.tokens(output)[: len(forced)]
    assert bench.accepts("Let me see." + output, dialect)


def test_a_call_can_start_inside_a_token(bench):
    constraint = bench.start(DIALECTS["smollm2"])
    assert constraint.forced() == []
    for token in bench.tokens("Well <tool_call"):
        constraint.advance(token)
    (wrong,), (right,) = bench.tokens("><"), bench.tokens(">")
    assert constraint.allows(right) and not constraint.allows(wrong)
    with pytest.raises(BackendError, match="grammar failed"):
        constraint.advance(wrong)


def test_declining_with_an_empty_list_must_be_followed_by_words(bench):
    assert not bench.accepts("<tool_call>[]</tool_call>", DIALECTS["smollm2"])
    assert bench.accepts("<tool_call>[]</tool_call>I cannot.", DIALECTS["smollm2"])


def test_choices(bench):
    twice = write_calls(HERMES.syntaxes[0], [SAY, SAY])
    assert bench.start(tools=()) is None
    assert bench.accepts(twice) and not bench.accepts(twice, parallel_tool_calls=False)
    assert bench.accepts(HERMES_SAY, tool_choice="say") and not bench.accepts(HERMES_SAY, tool_choice="trip")
    none = {"tool_choice": "none", "prompt": {"forbidden": HERMES.syntaxes}}
    assert bench.accepts("Words.", **none) and not bench.accepts(HERMES_SAY, **none)


def test_a_schema_with_tools_allows_a_call_or_an_answer(bench):
    schema = {"type": "array", "items": {"type": "integer"}}
    assert bench.accepts("[1, 2]", schema=schema) and bench.accepts(HERMES_SAY, schema=schema)
    assert not bench.accepts("Words.", schema=schema)
    assert not bench.accepts("[1, 2]", schema=schema, tool_choice="required")


@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}, {"schema": {"type": "integer"}}])
def test_a_model_may_think_first(bench, options):
    thought = "Not <tool_call>oops.</think>\n\n"
    assert bench.accepts(f"<think>{thought}{HERMES_SAY}", prompt={"may_reason": True}, **options)
    assert bench.accepts(HERMES_SAY, prompt={"may_reason": True}, **options)
    assert bench.accepts(thought + HERMES_SAY, prompt={"reasoning_open": True}, **options)
    assert not bench.accepts(f"<think>{thought}<tool_call>oops", prompt={"may_reason": True}, **options)


def test_harmony_reasons_and_answers_in_channels(bench):
    harmony, prompt = DIALECTS["harmony"], {"may_reason": True}
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    answer = f"{thought}<|channel|>final<|message|>12"
    assert bench.accepts(answer, harmony, (), prompt, schema={"type": "integer"})
    assert parse(harmony, answer).text == "12"
    for syntax in harmony.syntaxes[:2]:
        assert bench.accepts(thought + write_calls(syntax, [SAY]), harmony, TOOLS, prompt)


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "pythonic", "gemma"])  # one for each notation
def test_one_odd_keyword_among_a_hundred_tools_is_relaxed_for_its_tool_alone(bench, name, caplog):
    class Common(Trip):
        day: datetime.date | None = None
        key: uuid.UUID | None = None

    common = json.dumps(Common.model_json_schema())
    odd = tool(
        "odd", code={"type": "string", "pattern": "^(?!x)[a-z]+$"}, n={"type": "integer", "maximum": 5}
    )
    tools = [
        ToolSpec(f"trip{n}", "", json.loads(common.replace("urgent", f"urgent{n or ''}"))) for n in range(99)
    ]
    tools.append(odd)

    dialect = DIALECTS[name]

    def accepts(name, arguments):
        output = write_calls(dialect.syntaxes[0], [ToolCall("a1b2c3d4e", name, arguments)])
        return bench.accepts(output, dialect, tools, tool_choice="required")

    with caplog.at_level(logging.WARNING):
        assert accepts("trip0", TRIP) and not accepts("trip0", TRIP | {"seats": 0})
    assert accepts("odd", {"code": "xy", "n": 1}) and not accepts("odd", {"code": "ab", "n": 6})
    assert ["'odd'" in message and "pattern" in message for message in caplog.messages] == [True]
    assert "$.code" in check_call(ToolCall("", "odd", {"code": "xy", "n": 1}), tools)


def test_an_unusable_schema_is_an_error_for_an_answer_and_blocks_no_other_tool(bench):
    with pytest.raises(ValueError, match="schema cannot be used"):
        bench.start(schema={"type": "thing"})
    tools = [*TOOLS, tool("bad", a={"type": "thing"})]
    assert bench.accepts(HERMES_SAY, HERMES, tools)
    assert "cannot be checked" in check_call(ToolCall("", "bad", {"a": 1}), tools)
    assert "no tool named 'x'" in check_call(ToolCall("", "x", {}), tools)


def test_a_long_chain_of_references_is_refused(bench):
    links = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(450)} | {
        "d450": {}
    }
    schema = {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": links}
    with pytest.raises(ValueError, match="nested more than 100 levels"):
        bench.start(DIALECTS["pythonic"], [ToolSpec("deep", "", schema)])


def test_a_grammar_is_compiled_once_and_replies_do_not_share_its_state(bench, monkeypatch):
    schema = {"const": json.dumps("once")}
    first = bench.start(schema=schema, tools=())
    monkeypatch.setattr(bench.grammars, "_compile", None)
    likely = first.likely([])
    first.advance(likely[0])
    assert bench.start(schema=schema, tools=()).likely([]) == likely != first.likely([])
