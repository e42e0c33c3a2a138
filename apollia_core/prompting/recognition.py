"""Finds out what a chat template can show, by rendering samples through it and reading them back."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from apollia_core.prompting.chat_format import ChatFormat
from apollia_core.prompting.fitting import Abilities
from apollia_core.prompting.template import ChatTemplate, ChatTemplateError
from apollia_core.prompting.turns import Turn
from apollia_core.toolcalls.dialects import DIALECTS, Dialect, find_dialect
from apollia_core.toolcalls.parser import ToolCallParser
from apollia_core.toolcalls.writing import write_calls
from apollia_core.types import JsonSchema, ToolCall, ToolSpec

_CALL = ToolCall("probe0001", "probe_tool", {"amount": 3, "place": "probe place"})
_TOOL = ToolSpec(
    _CALL.name,
    "Probe purpose.",
    {
        "type": "object",
        "properties": {
            "amount": {"type": "integer", "description": "How many."},
            "place": {"type": "string", "description": "Where."},
        },
        "required": ["amount", "place"],
    },
)
_QUESTION = Turn("user", "Probe question.")
_RESULT = Turn("tool", "Probe result.", call_id=_CALL.id, name=_CALL.name)
_EXCHANGE = [_QUESTION, Turn("assistant", calls=(_CALL,)), _RESULT]
_KINDS: list[JsonSchema] = [
    {"type": "boolean"},
    {"type": ["boolean", "null"]},
    {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
]
_TURNS = {
    "s": Turn("system", "Probe rules."),
    "u": _QUESTION,
    "a": Turn("assistant", "Probe answer."),
    "c": _EXCHANGE[1],
    "t": Turn("assistant", "Probe remark.", (_CALL,)),
    "r": _RESULT,
}
# For each ability, conversations that need it, with a letter for each turn.
_SHAPES = {
    "any_order": "uu uaau ucru au",
    "text_with_calls": "utr utrau",
    "system": "su suau sucr",
    "several_systems": "ssu",
    "later_system": "suasu sus",
    "no_user": "s",
}


def recognise(
    template: ChatTemplate, dialect: str | Dialect | None = None, markers: Collection[str] = ()
) -> ChatFormat:
    """`markers` are the vocabulary's. With a `dialect`, only its variant is left to find."""
    chat = _with_calls(template, dialect, markers)
    if chat.can.tools:
        plain, *unions = (
            _try(chat, [_QUESTION], [_tool_taking(kind)]).lower().count("bool") for kind in _KINDS
        )
        chat = replace(chat, can=replace(chat.can, unions=min(unions) >= plain))
    # Each ability is tried with all those after it off, so that it alone can be what fails.
    can = replace(chat.can, **dict.fromkeys(_SHAPES, False))
    for name, shapes in _SHAPES.items():
        trial = replace(can, **{name: True})
        conversations = [[_TURNS[letter] for letter in shape] for shape in shapes.split()]
        if all(chat.shows_all(trial, turns, tools) for turns in conversations for tools in (False, True)):
            can = trial
    return replace(chat, can=can)


def _tool_taking(schema: JsonSchema) -> ToolSpec:
    return replace(_TOOL, input_schema={"properties": {"flag": schema | {"description": "Whether."}}})


def _with_calls(
    template: ChatTemplate, dialect: str | Dialect | None, markers: Collection[str]
) -> ChatFormat:
    """How the template shows tools, calls and results."""
    candidates = list(DIALECTS.values()) if dialect is None else [find_dialect(dialect)]
    chat = ChatFormat(template)
    if _QUESTION.text not in _try(chat, [_QUESTION], ()):
        in_blocks = replace(chat, wants_blocks=True)
        chat = in_blocks if _QUESTION.text in _try(in_blocks, [_QUESTION], ()) else chat
    can = Abilities(tools=_TOOL.description in _try(chat, [_QUESTION]))
    chat = replace(chat, can=can)
    if found := _by_written_call(chat, candidates):
        second = replace(_CALL, id="probe0002", arguments={"amount": 4, "place": "other place"})
        both = [
            _QUESTION,
            Turn("assistant", calls=(_CALL, second)),
            _RESULT,
            replace(_RESULT, call_id=second.id),
        ]
        chat, can = found, replace(can, parallel_calls="other place" in _try(found, both))
    else:
        # A template that writes calls in a way not found above is unknown, whatever markers it shares.
        is_silent = _CALL.arguments["place"] not in _try(chat, _EXCHANGE)
        named = _by_marker(template.source, markers, candidates) if is_silent else None
        if named is None and dialect is None:
            return replace(chat, can=replace(can, tools=False, calls=False, results=False))
        can = replace(can, calls=False)
        chat = replace(chat, dialect=named or candidates[0], is_recognised=True, can=can)
    text = _try(chat, _EXCHANGE)
    is_marked = text != _try(chat, [*_EXCHANGE[:-1], Turn("user", _RESULT.text)])
    shows_results = (can.calls or can.tools) and _RESULT.text in text and is_marked
    return replace(chat, can=replace(can, results=shows_results))


def _try(chat: ChatFormat, turns: list[Turn], tools: Sequence[ToolSpec] = (_TOOL,)) -> str:
    try:
        return chat.render_with(chat.can, turns, tools)
    except ChatTemplateError:
        return ""


def _by_written_call(native: ChatFormat, candidates: list[Dialect]) -> ChatFormat | None:
    """The syntax in which the template writes a call: to the letter if any does, else bar whitespace."""
    opening = _try(native, [_QUESTION]).partition(_QUESTION.text)[2]
    for wants_json_text in (False, True):
        matches: list[tuple[bool, int, ChatFormat]] = []
        turns: dict[str, str] = {}
        for dialect in candidates:
            for syntax in dialect.syntaxes:
                chat = replace(native, dialect=dialect.preferring(syntax), wants_json_text=wants_json_text)
                call = replace(_CALL, id=chat.call_id(_CALL, 0))
                if call.id not in turns:
                    turns[call.id] = _try(chat, _EXCHANGE).partition(_QUESTION.text)[2]
                expected = write_calls(syntax, [call])
                if _holds_call(turns[call.id], opening, expected, chat.dialect):
                    matches.append((expected in turns[call.id], len(expected), chat))
        if matches:
            return replace(max(matches, key=lambda match: match[:2])[2], is_recognised=True)
    return None


def _holds_call(turn: str, opening: str, expected: str, dialect: Dialect) -> bool:
    syntax = dialect.syntaxes[0]
    bare = "".join(expected.split())
    if bare.partition("}")[0] not in "".join(turn.split()):  # Most syntaxes need no pattern compiled.
        return False
    pattern = r"\s*".join(map(re.escape, bare))
    if syntax.notation == "object":  # It may also hold an id.
        pattern = pattern.replace(r"\}\s*\}", r'\}(?:,\s*"id":\s*"\w+")?\s*\}')
    found = re.search(pattern, turn)
    # A call with no marker must start the turn, or it is the inside of some other family's markup.
    if not found or (syntax.is_bare and turn[: found.start()].split() != opening.split()):
        return False
    parser = ToolCallParser(dialect, [_TOOL])
    calls = [(e.name, e.arguments) for e in parser.feed(found[0]) + parser.close() if e.kind == "call"]
    return calls == [(_CALL.name, _CALL.arguments)]


def _by_marker(source: str, markers: Collection[str], candidates: list[Dialect]) -> Dialect | None:
    """For a template that never writes a call: the first syntax whose opener it, or else a token, spells."""
    for place in (source, markers):
        for dialect in candidates:
            for syntax in dialect.syntaxes:
                if not syntax.is_bare and syntax.opener in place:
                    return dialect.preferring(syntax)
    return None
