"""Finds out how a chat template handles tools, by rendering a call through it and parsing that back."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from apollia_core.prompting.profiles import Aids
from apollia_core.prompting.template import ChatTemplate, ChatTemplateError
from apollia_core.prompting.tool_prompt import (
    calls_as_text,
    calls_of,
    descriptor,
    results_as_text,
    with_answer_leads,
    with_tool_prompt,
)
from apollia_core.toolcalls.dialects import DIALECTS, Dialect, find_dialect
from apollia_core.toolcalls.parser import ToolCallParser
from apollia_core.toolcalls.writing import write_calls, write_json
from apollia_core.types import Message, ToolCall, ToolSpec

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
_QUESTION: Message = {"role": "user", "content": "Probe question."}
_RESULT = "Probe result."


def _calling(*calls: ToolCall) -> Message:
    written = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}} for call in calls
    ]
    return {"role": "assistant", "content": "", "tool_calls": written}


def _result(call: ToolCall) -> Message:
    return {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": _RESULT}


_EXCHANGE = [_QUESTION, _calling(_CALL), _result(_CALL)]


@dataclass(frozen=True)
class ChatFormat:
    """Renders conversations, and fills in as plain text whatever the template cannot do."""

    template: ChatTemplate
    dialect: Dialect = DIALECTS["smollm2"]
    is_recognised: bool = False
    lists_tools: bool = True
    writes_calls: bool = True
    writes_parallel_calls: bool = True
    writes_results: bool = True
    has_system_role: bool = True
    wants_json_text: bool = False  # for a call's arguments, in place of a mapping
    aids: Aids = field(default_factory=Aids)

    def render(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec] = (), thinking: bool | None = None
    ) -> str:
        variables: dict[str, Any] = {"add_generation_prompt": True}
        if thinking is not None:
            variables |= {"enable_thinking": thinking, "thinking": thinking}
        if tools and self.lists_tools:
            variables["tools"] = [descriptor(tool) for tool in tools]
        elif tools:
            syntax = self.dialect.syntaxes[0]
            messages = with_tool_prompt(messages, tools, syntax, short=self.aids.short_prompt)
        if not self.writes_parallel_calls:
            messages = _one_call_a_turn(messages)
        if not self.writes_calls:
            messages = calls_as_text(messages, self.dialect.syntaxes[0])
        lead = ""
        if self.aids.answer_lead:
            messages, lead = with_answer_leads(messages, self.aids.answer_lead)
        if not self.writes_results:
            messages = results_as_text(messages)
        if not self.has_system_role:
            messages = _system_as_user(messages)
        return self.template.render(self._shaped(messages), **variables) + lead

    def _shaped(self, messages: Sequence[Message]) -> list[Message]:
        """Messages under the keys that templates read."""
        shaped = []
        ids: dict[str, str] = {}
        for message in messages:
            message = dict(message)
            if reasoning := message.get("reasoning"):
                message["reasoning_content"] = message["thinking"] = reasoning
            if calls := calls_of(message):
                # Templates put their own line break between text and a call.
                message["content"] = message["content"].rstrip()
                if self.dialect.answer_header and message["content"]:
                    message.pop("thinking", None)  # Harmony's template takes one or the other.
                message["tool_calls"] = []
                for index, call in enumerate(calls):
                    ids[call.id] = self.call_id(call, index)
                    arguments = write_json(call.arguments) if self.wants_json_text else call.arguments
                    function = {"name": call.name, "arguments": arguments}
                    message["tool_calls"].append(
                        {"id": ids[call.id], "type": "function", "function": function}
                    )
            if "tool_call_id" in message:
                message["tool_call_id"] = ids.get(message["tool_call_id"], message["tool_call_id"])
            shaped.append(message)
        return shaped

    def call_id(self, call: ToolCall, index: int) -> str:
        """Kimi's templates print the id in place of the name; Mistral's insist on nine characters."""
        if "$index" in self.dialect.syntaxes[0].call:
            return f"functions.{call.name}:{index}"
        return hashlib.sha256(call.id.encode(errors="replace")).hexdigest()[:9]


def recognise(
    template: ChatTemplate, dialect: str | Dialect | None = None, markers: Collection[str] = ()
) -> ChatFormat:
    """`markers` are the vocabulary's. With a `dialect`, only its variant is left to find."""
    candidates = list(DIALECTS.values()) if dialect is None else [find_dialect(dialect)]
    system = {"role": "system", "content": "Probe rules."}
    chat = ChatFormat(template)
    chat = replace(
        chat,
        has_system_role=system["content"] in _try(chat, [system, _QUESTION], ()),
        lists_tools=_TOOL.description in _try(chat, [_QUESTION]),
    )
    if found := _by_written_call(chat, candidates):
        second = replace(_CALL, id="probe0002", arguments={"amount": 4, "place": "other place"})
        both = _try(found, [_QUESTION, _calling(_CALL, second), _result(_CALL), _result(second)])
        chat = replace(found, writes_parallel_calls="other place" in both)
    else:
        # A template that writes calls in a way not found above is unknown, whatever markers it shares.
        is_silent = _CALL.arguments["place"] not in _try(chat, _EXCHANGE)
        named = _by_marker(template.source, markers, candidates) if is_silent else None
        if named is None and dialect is None:
            return replace(chat, lists_tools=False, writes_calls=False, writes_results=False)
        chat = replace(chat, dialect=named or candidates[0], is_recognised=True, writes_calls=False)
    knows_results = chat.writes_calls or chat.lists_tools
    return replace(chat, writes_results=knows_results and _RESULT in _try(chat, _EXCHANGE))


def _try(chat: ChatFormat, messages: list[Message], tools: Sequence[ToolSpec] = (_TOOL,)) -> str:
    try:
        return chat.render(messages, tools)
    except ChatTemplateError:
        return ""


def _by_written_call(native: ChatFormat, candidates: list[Dialect]) -> ChatFormat | None:
    """The syntax in which the template writes a call: to the letter if any does, else bar whitespace."""
    opening = _try(native, [_QUESTION]).partition(_QUESTION["content"])[2]
    for wants_json_text in (False, True):
        matches: list[tuple[bool, int, ChatFormat]] = []
        turns: dict[str, str] = {}
        for dialect in candidates:
            for syntax in dialect.syntaxes:
                chat = replace(native, dialect=dialect.preferring(syntax), wants_json_text=wants_json_text)
                call = replace(_CALL, id=chat.call_id(_CALL, 0))
                if call.id not in turns:
                    turns[call.id] = _try(chat, _EXCHANGE).partition(_QUESTION["content"])[2]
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


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Give each call a turn of its own, followed by its result."""
    turns: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            answered = [t for t in waiting if t["tool_calls"][0]["id"] == message["tool_call_id"]][:1]
            waiting = [turn for turn in waiting if turn not in answered]
            turns += [*answered, message]
            continue
        turns += waiting
        calls = message.get("tool_calls", ())
        waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
        if calls:
            waiting[0] = message | waiting[0] | {"content": message["content"]}
        else:
            turns.append(message)
    return turns + waiting


def _system_as_user(messages: Sequence[Message]) -> list[Message]:
    merged: list[Message] = []
    for message in messages:
        if message["role"] == "system":
            message = {**message, "role": "user"}
        if merged and merged[-1]["role"] == message["role"] == "user":
            message = {"role": "user", "content": f"{merged.pop()['content']}\n\n{message['content']}"}
        merged.append(message)
    return merged
