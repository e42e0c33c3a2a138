import ast
import json

import pytest

from apollia_core.toolcalls import Dialect, Syntax, ToolCallParser
from apollia_core.toolcalls.parser import MAX_CALL_BYTES
from apollia_core.toolcalls.writing import write_calls
from apollia_core.types import ToolCall
from tests.toolcalls.replies import parse, parse_every_way
from tests.toolcalls.strategies import SYNTAX_IDS, SYNTAXES, tool_for

F = '{"name": "f", "arguments": {"a": 1}}'
CALL = f"<tool_call>{F}</tool_call>"
RAN = [("f", {"a": 1})]


def hermes(arguments):
    return f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'


def qwen(value):
    return f"<tool_call><function=f><parameter=a>\n{value}\n</parameter></function></tool_call>"


@pytest.mark.parametrize(
    ("dialect", "output", "calls", "malformed", "text"),
    [
        ("hermes", hermes('{"a": 1,}'), [], 1, ""),
        ("hermes", hermes("{'a': 1}") + " Done.", [], 1, " Done."),
        ("hermes", hermes('"{}"'), [], 1, ""),
        ("hermes", hermes('{"a": 0, "a": 1}'), RAN, 0, ""),
        ("hermes", '<tool_call>{"name": "f", "name": "g"}</tool_call>', [], 1, ""),
        ("hermes", '<tool_call>{"arguments": {}}</tool_call>' + CALL, RAN, 1, ""),
        ("hermes", '<tool_call>{"id": 7, "name": "f"}</tool_call>', [("f", {})], 0, ""),
        ("hermes", f"<tool_call>{F}", [], 1, ""),
        ("hermes", f"<tool_call>{F}\n{CALL}", RAN, 1, ""),
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"a": "x}}\n</tool_call>\n' + CALL, RAN, 1, ""),
        ("hermes", f"<think>{CALL}</think>No.", [], 0, "No."),
        ("hermes", '<think><tool_call>{"name": "f</think>\nNo.', [], 0, "No."),
        ("hermes", f"<think>{CALL} or not", [], 0, ""),
        ("hermes", f"<think>{CALL}<tool_call>{F[:-3]}", [], 0, ""),
        ("hermes", "Use <think>x</think>.", [], 0, "Use <think>x</think>."),
        ("hermes", f"```{CALL}```", RAN, 0, "``````"),
        ("hermes", " \n", [], 0, " \n"),
        (
            "smollm2",
            f'<tool_call>[{F}, {{"name": "f", "arguments": {{"a": }}}}, {F}]</tool_call>',
            RAN * 2,
            1,
            "",
        ),
        ("smollm2", f"<tool_call>[{F[:-1]}]</tool_call>Done.", [], 1, "Done."),
        ("smollm2", f"<tool_call>[{F}, {F[:20]}", RAN, 1, ""),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a": , "b": "[TOOL_CALLS]g[ARGS]{}"} Done.', [], 1, " Done."),
        ("llama3", 'Try {"name": "f", "parameters": {}}', [], 0, 'Try {"name": "f", "parameters": {}}'),
        ("llama3", '{"name": "f"}', [], 0, '{"name": "f"}'),
        ("llama3", '{"type": "function", "name": "f", "parameters": {"a": 1}}', RAN, 0, ""),
        ("llama3", '{"name": "f", "parameters": {}, "description": "x"}', [], 1, ""),
        ("llama3", "<|python_tag|>f.call(a=1)", RAN, 0, ""),
        ("pythonic", "[see(above)] and []", [], 0, "[see(above)] and []"),
        ("pythonic", "[] is empty", [], 0, "[] is empty"),
        ("pythonic", "[f(a=open('x')), f(a=1)]", RAN, 1, ""),
        ("qwen3_xml", "<tool_call><function=f><parameter=a>1</function></tool_call>", [], 1, ""),
        (
            "gemma",
            '<|tool_call>call:f{a:,b:<|"|><|tool_call>call:g{}<tool_call|><|"|>}<tool_call|>',
            [],
            1,
            "",
        ),
        ("harmony", '<|channel|>analysis to=browser.open<|message|>{"a": 1}<|call|>', [], 1, ""),
        ("harmony", "<|channel|>final <|constrain|>json<|message|>{}<|return|>", [], 0, "{}"),
        ("deepseek", "<｜tool▁calls▁begin｜><｜tool▁calls▁end｜>", [], 0, ""),
    ],
)
def test_only_a_call_that_was_clearly_made_is_a_call(dialect, output, calls, malformed, text):
    reply = parse_every_way(dialect, output)
    assert (reply.calls, len(reply.malformed), reply.text) == (calls, malformed, text)


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "integer"]}, '"7"', '"7"'),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"allOf": [{"$ref": "#/$defs/count"}]}, " 12 ", 12),
        ({"$ref": "#/properties/a"}, "x", "x"),
        ({"type": "integer"}, "a few", "a few"),
        ({"type": "array"}, "['x', True]", ["x", True]),
        ({}, "[1]", [1]),
    ],
)
def test_a_raw_value_takes_its_type_from_the_schema(schema, raw, value):
    parameters = {"properties": {"a": schema}, "$defs": {"count": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    assert parse_every_way("qwen3_xml", qwen(raw), tools).calls == [("f", {"a": value})]


@pytest.mark.parametrize(
    "literal",
    [
        r"'\x41\101\U0001F331\a\0'",
        '"""a"b\n"" c"""',
        "''",
        "'a\\\nb'",
        "1_000",
        "0x1F",
        ".5",
        "+2.",
        "[1,]",
        "1e3",
    ],
)
def test_python_literals_mean_what_they_do_in_python(literal):
    assert parse_every_way("pythonic", f"[f(a={literal})]").calls == [("f", {"a": ast.literal_eval(literal)})]


def test_integers_are_exact_past_the_interpreters_digit_limit():
    assert parse("hermes", hermes('{"a": -1' + "0" * 9000 + "7}")).calls == [("f", {"a": -(10**9001) - 7})]


@pytest.mark.parametrize(("dialect", "syntax"), SYNTAXES, ids=SYNTAX_IDS)
def test_arguments_stream_before_the_call_ends(dialect, syntax):
    call = ToolCall("a1b2c3d4e", "f", {"body": "first part, second part"})
    output = write_calls(syntax, [call])
    events = ToolCallParser(dialect, [tool_for(call)]).feed(output[: output.index(", second")])
    assert [(event.kind, event.name or event.text) for event in events] == [
        ("call_start", "f"),
        ("arguments", '{"body": "first part'),
    ]


def test_a_ten_megabyte_argument_is_read():
    body = 'a "line" of é\n' * 700_000
    output = hermes(json.dumps({"a": body}))
    assert parse("hermes", output, cuts=range(0, len(output), 4096)).calls == [("f", {"a": body})]


def test_a_call_past_the_size_limit_is_refused_with_all_that_follows():
    reply = parse("qwen3_xml", qwen("x" * MAX_CALL_BYTES) + qwen(1))
    assert reply.calls == []
    assert [reason for _, reason in reply.malformed] == [f"the call is larger than {MAX_CALL_BYTES} bytes"]


def test_nesting_past_the_limit_is_refused():
    assert parse("hermes", hermes('{"a": ' + "[" * 255 + "]" * 255 + "}")).calls
    reply = parse("hermes", hermes('{"a": ' + "[" * 100_000 + "]" * 100_000 + "}") + CALL)
    assert reply.calls == RAN
    assert "nested more than 256" in reply.malformed[0][1]


def test_a_new_dialect_is_only_data():
    syntax = Syntax(
        '<function name="$name">$parameters</function>', parameter='<param name="$key">$value</param>'
    )
    dialect = Dialect("minicpm", (syntax,), reasoning=("<hm>", "</hm>"))
    reply = parse_every_way(dialect, '<hm>Go.</hm><function name="f"><param name="a">1</param></function>')
    assert (reply.reasoning, reply.calls) == ("Go.", RAN)


@pytest.mark.parametrize("call", ["<x>$name", "$name$json", "<x>$name$parameters", "<x>$name$object"])
def test_a_syntax_that_cannot_be_read_is_refused(call):
    with pytest.raises(ValueError, match="needs"):
        Syntax(call)


def test_misuse_is_a_clear_error():
    with pytest.raises(ValueError, match="unknown dialect 'qwen'; choose one of hermes"):
        ToolCallParser("qwen")
    parser = ToolCallParser("hermes")
    with pytest.raises(TypeError):
        parser.feed(3)
    assert parser.close() == parser.close() == []
    with pytest.raises(ValueError, match="closed"):
        parser.feed("x")


def test_results_that_the_caller_keeps_never_change():
    parser = ToolCallParser("hermes")
    lists, events = [], []
    for letter in "abcdefghi":
        lists.append(parser.feed(letter))
        events.append(parser.feed(letter.upper())[0])
        assert [event.text for event in parser.feed("dropped")] == ["dropped"]
    assert "".join(kept[0].text for kept in lists) == "abcdefghi"
    assert "".join(event.text for event in events) == "ABCDEFGHI"
