"""A chat template with what is known of it, which renders any conversation."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from apollia_core.prompting.fitting import Abilities, fit
from apollia_core.prompting.profiles import Profile
from apollia_core.prompting.template import ChatTemplate
from apollia_core.prompting.tool_prompt import descriptor
from apollia_core.prompting.turns import Turn
from apollia_core.toolcalls.dialects import FALLBACK, Dialect
from apollia_core.toolcalls.writing import write_json
from apollia_core.types import Message, ToolCall, ToolSpec


@dataclass(frozen=True)
class ChatFormat:
    template: ChatTemplate
    dialect: Dialect = FALLBACK
    is_recognised: bool = False
    wants_json_text: bool = False  # for a call's arguments, in place of a mapping
    can: Abilities = field(default_factory=Abilities)
    profile: Profile = field(default_factory=Profile)

    def render(
        self, turns: Sequence[Turn], tools: Sequence[ToolSpec] = (), thinking: bool | None = None
    ) -> str:
        variables: dict[str, Any] = {"add_generation_prompt": True}
        if thinking is not None:
            variables |= {"enable_thinking": thinking, "thinking": thinking}
        if tools and self.can.tools:
            variables["tools"] = [descriptor(tool) for tool in tools]
        turns, lead = fit(turns, tools, self.can, self.dialect.syntaxes[0], self.profile)
        return self.template.render(list(self._messages(turns)), **variables) + lead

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
            yield message

    def call_id(self, call: ToolCall, index: int) -> str:
        """Kimi's templates print the id in place of the name; Mistral's insist on nine characters."""
        if "$index" in self.dialect.syntaxes[0].call:
            return f"functions.{call.name}:{index}"
        return hashlib.sha256(call.id.encode(errors="replace")).hexdigest()[:9]
