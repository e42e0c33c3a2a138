"""Calls that a syntax can carry, and output made of a dialect's own pieces."""

from hypothesis import strategies as st

from apollia_core.schemas.types import type_of
from apollia_core.toolcalls import DIALECTS
from apollia_core.toolcalls.dialects import pieces
from apollia_core.toolcalls.writing import write_calls
from apollia_core.types import ToolCall, ToolSpec

SYNTAXES = [(dialect, syntax) for dialect in DIALECTS.values() for syntax in dialect.syntaxes]
SYNTAX_IDS = [f"{dialect.name}-{dialect.syntaxes.index(syntax)}" for dialect, syntax in SYNTAXES]
_AWKWARD = [*"{}[](),:;=<>'\"\\ \n", '"""', "\\u", "\\ud83c", "é", "🌱", "null", "True", "-1.5e3", "007", "f"]
EXAMPLE = ToolCall("a1b2c3d4e", "f", {"a": 'é"\n', "b": [1, {"c": None}, -2.5], "d": True})


def fragments(dialect):
    """Everything that the dialect gives a meaning to."""
    found = {*_AWKWARD, *dialect.reasoning, dialect.answer_header, '"name"', '"arguments"'}
    for syntax in dialect.syntaxes:
        found |= {syntax.open, syntax.close, syntax.quote, syntax.opener}
        found |= {literal for literal, _ in pieces(syntax.call) + pieces(syntax.parameter)}
    return sorted(found - {""})


def calls(dialect, syntax):
    strings = st.lists(st.sampled_from(fragments(dialect)) | st.text(max_size=4), max_size=4).map("".join)
    if syntax.parameter:  # Raw values have no way to escape their closing tag.
        tag = pieces(syntax.parameter)[-1][0].strip()
        strings = strings.map(lambda text: text.replace(tag, f"{tag} and"))
    scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    values = st.recursive(
        scalars | strings,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(strings, inner, max_size=3),
        max_leaves=5,
    )
    arguments = st.dictionaries(st.sampled_from(["a", "from", "name", "clé", "_b2"]), values, max_size=3)
    names = st.sampled_from(["f", "get_status", "depot.stock-check", "functions", "função"])
    call = st.builds(ToolCall, st.just("a1b2c3d4e"), names, arguments)
    return st.lists(
        call, min_size=1, max_size=1 if syntax.separator is None else 3, unique_by=lambda c: c.name
    )


def tool_for(call):
    properties = {key: {"type": type_of(value)} for key, value in call.arguments.items()}
    return ToolSpec(call.name, "", {"type": "object", "properties": properties})


def damaged_output(dialect):
    """Whole calls, their beginnings and ends, markers and stray bytes, in any order."""
    whole = st.sampled_from([write_calls(syntax, [EXAMPLE]).encode() for syntax in dialect.syntaxes])
    cut = st.builds(
        lambda text, at, head: text[:at] if head else text[at:], whole, st.integers(0, 200), st.booleans()
    )
    marker = st.sampled_from([fragment.encode() for fragment in fragments(dialect)])
    return st.lists(st.one_of(whole, cut, marker, st.binary(max_size=3)), max_size=8).map(b"".join)
