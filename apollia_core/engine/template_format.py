"""Finds out how a chat template handles tools, by rendering a call through it and parsing that back."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from apollia_core.engine.template import ChatTemplate, ChatTemplateError
from apollia_core.engine.tool_prompt import calls_as_text, calls_of, results_as_text, with_tool_prompt
from apollia_core.toolcalls.dialects import DIALECTS, Dialect, Syntax, find_dialect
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
_CALLING: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"id": _CALL.id, "type": "function", "function": {"name": _CALL.name, "arguments": _CALL.arguments}}
    ],
}
_RESULT: Message = {"role": "tool", "tool_call_id": _CALL.id, "name": _CALL.name, "content": "Probe result."}


@dataclass(frozen=True)
class ChatFormat:
    """Renders conversations, and fills in as plain text whatever the template cannot do."""

    template: ChatTemplate
    dialect: Dialect = DIALECTS["smollm2"]
    is_recognised: bool = False
    lists_tools: bool = True
    writes_calls: bool = True
    writes_results: bool = True
    has_system_role: bool = True
    wants_json_text: bool = False  # for a call's arguments, in place of a mapping

    def render(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec] = (), thinking: bool | None = None
    ) -> str:
        variables: dict[str, Any] = {"add_generation_prompt": True}
        if thinking is not None:
            variables |= {"enable_thinking": thinking, "thinking": thinking}
        if tools and self.lists_tools:
            variables["tools"] = [_descriptor(tool) for tool in tools]
        elif tools:
            messages = with_tool_prompt(messages, tools, self.dialect.syntaxes[0])
        if not self.writes_calls:
            messages = calls_as_text(messages, self.dialect.syntaxes[0])
        if not self.writes_results:
            messages = results_as_text(messages)
        if not self.has_system_role:
            messages = _system_as_user(messages)
        return self.template.render(self._shaped(messages), **variables)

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
                    ids[call.id] = self._call_id(call, index)
                    arguments = write_json(call.arguments) if self.wants_json_text else call.arguments
                    function = {"name": call.name, "arguments": arguments}
                    message["tool_calls"].append(
                        {"id": ids[call.id], "type": "function", "function": function}
                    )
            if "tool_call_id" in message:
                message["tool_call_id"] = ids.get(message["tool_call_id"], message["tool_call_id"])
            shaped.append(message)
        return shaped

    def _call_id(self, call: ToolCall, index: int) -> str:
        """Kimi's templates print the id in place of the name; Mistral's insist on nine characters."""
        if "$index" in self.dialect.syntaxes[0].call:
            return f"functions.{call.name}:{index}"
        return hashlib.sha256(call.id.encode(errors="replace")).hexdigest()[:9]


def recognise(template: ChatTemplate, dialect: str | Dialect | None = None) -> ChatFormat:
    """The format of `template`. Passing `dialect` settles the family, and leaves its variant to find."""
    candidates = list(DIALECTS.values()) if dialect is None else [find_dialect(dialect)]
    plain = ChatFormat(template)
    system = {"role": "system", "content": "Probe rules."}
    native = replace(
        plain,
        has_system_role=system["content"] in _try(plain, [system, _QUESTION], ()),
        lists_tools=_TOOL.description in _try(plain, [_QUESTION]),
    )
    if found := _by_written_call(native, candidates):
        return found
    written = _try(native, [_QUESTION, _CALLING, _RESULT])
    writes_calls = _CALL.arguments["place"] in written
    if dialect is not None:
        return replace(
            native,
            dialect=candidates[0],
            is_recognised=True,
            writes_calls=False,
            writes_results=native.lists_tools and _RESULT["content"] in written,
        )
    if native.lists_tools and not writes_calls and (described := _by_description(template, candidates)):
        writes_results = _RESULT["content"] in written
        return replace(
            native, dialect=described, is_recognised=True, writes_calls=False, writes_results=writes_results
        )
    return replace(native, lists_tools=False, writes_calls=False, writes_results=False)


def _try(chat: ChatFormat, messages: list[Message], tools: Sequence[ToolSpec] = (_TOOL,)) -> str:
    try:
        return chat.render(messages, tools)
    except ChatTemplateError:
        return ""


def _by_written_call(native: ChatFormat, candidates: list[Dialect]) -> ChatFormat | None:
    """The syntax in which the template writes a call: to the letter if any does, else bar whitespace."""
    matches: list[tuple[bool, int, ChatFormat]] = []
    rendered: dict[tuple[str, bool], str] = {}
    for wants_json_text in (False, True):
        for dialect in candidates:
            for syntax in dialect.syntaxes:
                chat = replace(native, dialect=dialect.preferring(syntax), wants_json_text=wants_json_text)
                call = replace(_CALL, id=chat._call_id(_CALL, 0))
                if (key := (call.id, wants_json_text)) not in rendered:
                    rendered[key] = _try(chat, [_QUESTION, _CALLING, _RESULT])
                turn = rendered[key].partition(_QUESTION["content"])[2]
                expected = write_calls(syntax, [call])
                if _holds_call(turn, expected, chat.dialect, syntax):
                    chat = replace(chat, is_recognised=True, writes_results=_RESULT["content"] in turn)
                    matches.append((expected in turn, len(expected), chat))
        if matches:
            return max(matches, key=lambda match: match[:2])[2]
    return None


def _holds_call(turn: str, expected: str, dialect: Dialect, syntax: Syntax) -> bool:
    # The same characters in the same order; an object may also hold an id.
    pattern = r"\s*".join(map(re.escape, "".join(expected.split())))
    if syntax.notation == "object":
        pattern = pattern.replace(r"\}\s*\}", r'\}(?:,\s*"id":\s*"\w+")?\s*\}')
    if syntax.is_bare:  # It must be the whole turn, not the inside of some other family's markup.
        pattern = rf"(?<=\n\n){pattern}(?=<\|eo[tm])"
    found = re.search(pattern, turn)
    if not found:
        return False
    parser = ToolCallParser(dialect, [_TOOL])
    events = parser.feed(found[0]) + parser.close()
    return [(event.name, event.arguments) for event in events if event.kind == "call"] == [
        (_CALL.name, _CALL.arguments)
    ]


def _by_description(template: ChatTemplate, candidates: list[Dialect]) -> Dialect | None:
    """For a template that lists tools and never writes a call: the first syntax whose marker it names."""
    for dialect in candidates:
        for syntax in dialect.syntaxes:
            if not syntax.is_bare and syntax.opener in template.source:
                return dialect.preferring(syntax)
    return None


def _descriptor(tool: ToolSpec) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}} | tool.input_schema
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _system_as_user(messages: Sequence[Message]) -> list[Message]:
    merged: list[Message] = []
    for message in messages:
        if message["role"] == "system":
            message = {**message, "role": "user"}
        if merged and merged[-1]["role"] == message["role"] == "user":
            message = {"role": "user", "content": f"{merged.pop()['content']}\n\n{message['content']}"}
        merged.append(message)
    return merged
