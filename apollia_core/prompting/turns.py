"""A conversation as frozen values. Callers and backends exchange dicts: see `types.Message`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from apollia_core.types import Message, ToolCall


@dataclass(frozen=True, slots=True)
class Turn:
    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    call_id: str = ""  # This and the rest belong to a tool's result.
    name: str = ""
    is_error: bool = False

    @classmethod
    def of(cls, message: Message) -> Turn:
        return cls(
            message["role"],
            message["content"],
            tuple(ToolCall(call["id"], **call["function"]) for call in message.get("tool_calls", ())),
            message.get("reasoning", ""),
            message.get("tool_call_id", ""),
            message.get("name", ""),
            message.get("is_error", False),
        )
