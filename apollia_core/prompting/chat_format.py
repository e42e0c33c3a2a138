"""A chat template with what is known of it, which renders any conversation."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from apollia_core.prompting.fitting import Abilities, fit
from apollia_core.prompting.profiles import Profile
from apollia_core.prompting.template import ChatTemplate, ChatTemplateError
from apollia_core.prompting.tool_prompt import descriptor
from apollia_core.prompting.turns import Turn
from apollia_core.toolcalls.dialects import FALLBACK, Dialect
from apollia_core.toolcalls.writing import write_json
from apollia_core.types import Message, ToolCall, ToolSpec

_LABEL = re.compile(r"Label[\dx]+")
_TOOL = ToolSpec("probe", "Labelx", {"properties": {"place": {"type": "string", "description": "Where."}}})
_REMEMBERED_SHAPES = 4096


@dataclass(frozen=True)
class ChatFormat:
    template: ChatTemplate
    dialect: Dialect = FALLBACK
    is_recognised: bool = False
    wants_json_text: bool = False  # for a call's arguments, in place of a mapping
    wants_blocks: bool = False  # for a message's content, in place of text
    can: Abilities = field(default_factory=Abilities)
    profile: Profile = field(default_factory=Profile)

    _verdicts: dict[tuple[Abilities, bool, int], bool] = field(
        default_factory=dict, init=False, compare=False
    )

    def render(self, turns: Sequence[Turn], tools: Sequence[ToolSpec] = (), **variables: Any) -> str:
        """A shape that the probes did not foresee gets plainer turns, until the template shows them all."""
        as_text = replace(self.can, calls=False, results=False, no_user=False, any_order=False)
        failure = None
        for can in dict.fromkeys([self.can, as_text, replace(as_text, tools=False, system=False)]):
            try:
                text = self.render_with(can, turns, tools, **variables)
            except ChatTemplateError as error:
                if error.is_past_limit:
                    raise
                failure = failure or error
            else:
                if self.shows_all(can, turns, bool(tools)):
                    return text
        raise failure or ChatTemplateError(
            "the model's chat template leaves out a message of this conversation"
        )

    def shows_all(self, can: Abilities, turns: Sequence[Turn], has_tools: bool) -> bool:
        """Renders the same shape with a label for each text, since a real one may be escaped or repeated."""
        labelled, ids = [], dict[str, str]()
        for at, turn in enumerate(turns):
            calls = tuple(
                ToolCall(f"{at}.{n}", _TOOL.name, {"place": f"Label{at}x{n}x"})
                for n in range(len(turn.calls))
            )
            ids |= {call.id: label.id for call, label in zip(turn.calls, calls, strict=True)}
            text, call_id = turn.text.strip() and f"Label{at}x", ids.get(turn.call_id, "")
            labelled.append(
                (turn.role, text, calls, turn.reasoning and "Hm.", call_id, turn.name and _TOOL.name)
            )
        key = can, has_tools, hash(shape := repr(labelled))
        if (verdict := self._verdicts.get(key)) is None:
            expected = {*_LABEL.findall(shape), *[_TOOL.description] * has_tools}
            try:
                text = self.render_with(can, [Turn(*fields) for fields in labelled], [_TOOL] * has_tools)
            except ChatTemplateError:
                text = ""
            if len(self._verdicts) >= _REMEMBERED_SHAPES:
                self._verdicts.clear()
            verdict = self._verdicts[key] = bool(text) and expected <= set(_LABEL.findall(text))
        return verdict

    def render_with(
        self, can: Abilities, turns: Sequence[Turn], tools: Sequence[ToolSpec], **variables: Any
    ) -> str:
        if tools and can.tools:
            variables["tools"] = [descriptor(tool, plain_types=not can.unions) for tool in tools]
        turns, lead = fit(turns, tools, can, self.dialect.syntaxes[0], self.profile)
        return (
            self.template.render(list(self._messages(turns)), add_generation_prompt=True, **variables) + lead
        )

    def _messages(self, turns: Sequence[Turn]) -> Iterator[Message]:
        """Turns under the keys that templates read."""
        ids: dict[str, str] = {}
        for turn in turns:
            message: Message = {"role": turn.role, "content": turn.text}
            if turn.reasoning:
                message |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), turn.reasoning)
            if turn.calls:
                # Templates put their own line break between text and a call.
                message |= {"content": turn.text.rstrip(), "tool_calls": []}
                if self.dialect.answer_header and message["content"]:
                    message.pop("thinking", None)  # Harmony's template takes one or the other.
            for index, call in enumerate(turn.calls):
                ids[call.id] = self.call_id(call, index)
                arguments = write_json(call.arguments) if self.wants_json_text else call.arguments
                function = {"name": call.name, "arguments": arguments}
                message["tool_calls"].append({"id": ids[call.id], "type": "function", "function": function})
            if turn.role == "tool":
                call_id = ids.get(turn.call_id, turn.call_id)
                message |= {"tool_call_id": call_id, "name": turn.name, "is_error": turn.is_error}
            if self.wants_blocks:
                message["content"] = [{"type": "text", "text": message["content"]}]
            yield message

    def call_id(self, call: ToolCall, index: int) -> str:
        """Kimi's templates print the id in place of the name; Mistral's insist on nine characters."""
        if "$index" in self.dialect.syntaxes[0].call:
            return f"functions.{call.name}:{index}"
        return hashlib.sha256(call.id.encode(errors="replace")).hexdigest()[:9]
