import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apollia_core.toolcalls import DIALECTS
from apollia_core.toolcalls.writing import write_calls
from tests.toolcalls.replies import parse
from tests.toolcalls.strategies import EXAMPLE, SYNTAX_IDS, SYNTAXES, calls, damaged_output, tool_for


@pytest.mark.parametrize(("dialect", "syntax"), SYNTAXES, ids=SYNTAX_IDS)
def test_written_calls_parse_back(dialect, syntax):
    @settings(max_examples=25)
    @given(calls(dialect, syntax))
    def check(written):
        output, tools = write_calls(syntax, written), [tool_for(call) for call in written]
        for cuts in ((), range(len(output.encode()))):
            reply = parse(dialect.name, output, tools, cuts=cuts)
            assert reply.calls == [(call.name, call.arguments) for call in written]
            assert (reply.text, reply.reasoning, reply.malformed) == ("", "", [])

    check()


@pytest.mark.parametrize(("dialect", "syntax"), SYNTAXES, ids=SYNTAX_IDS)
def test_a_call_that_is_cut_off_is_never_completed_by_guessing(dialect, syntax):
    output = write_calls(syntax, [EXAMPLE]).encode()
    last_value = output.lower().rindex(b"true") + 4
    for size in range(len(output)):
        reply = parse(dialect, output[:size], [tool_for(EXAMPLE)])
        assert reply.calls in ([], [(EXAMPLE.name, EXAMPLE.arguments)] * (size > last_value))
        # A Harmony header is no call until it names a recipient.
        is_silent = size == 0 or (
            size >= len("<|channel|>") and dialect.answer_header and b"to=" not in output[:size]
        )
        assert len(reply.malformed) + len(reply.calls) + bool(reply.text) == (not is_silent), output[:size]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_any_bytes_give_the_same_reply_however_they_are_cut(dialect):
    @settings(max_examples=100)
    @given(damaged_output(DIALECTS[dialect]), st.booleans(), st.lists(st.integers(0, 400), max_size=4))
    def check(output, reasoning_open, cuts):
        options = {"tools": [tool_for(EXAMPLE)], "reasoning_open": reasoning_open}
        whole = parse(dialect, output, **options)
        assert parse(dialect, output, cuts=cuts, **options) == whole
        assert parse(dialect, output, cuts=range(len(output)), **options) == whole

    check()


@settings(max_examples=300)
@given(
    st.lists(
        st.sampled_from([*'{}[],:" \\-+.eE019', '"a"', "true", "null", "\\n", "\\u00e9"]), max_size=8
    ).map("".join)
    | st.decimals(allow_nan=False, allow_infinity=False).map(str)
)
def test_json_is_read_as_the_standard_library_reads_it(value):
    arguments = f'{{"x": [{value}]}}'
    reply = parse("hermes", f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>')
    try:
        expected = [("f", json.loads(arguments))]
    except ValueError:
        expected = []
    assert repr(reply.calls) == repr(expected)
