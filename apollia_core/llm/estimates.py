"""About how many tokens things take, where no backend has counted them."""

from __future__ import annotations

import json
from collections.abc import Iterable

from apollia_core.types import Message, ToolSpec

_IMAGE_TOKENS = 1500
_MARKER_TOKENS = 8  # What a template puts around a text.


def text_tokens(text: str) -> int:
    """At 3.5 bytes a token."""
    return len(text if text.isascii() else text.encode(errors="replace")) * 2 // 7


def message_tokens(message: Message) -> int:
    content = message["content"]
    if isinstance(content, str):
        tokens = _marked(content)
    else:
        tokens = sum(_marked(b["text"]) if b["type"] == "text" else _IMAGE_TOKENS for b in content)
    for call in message.get("tool_calls", ()):
        tokens += _marked(json.dumps(call["function"], ensure_ascii=False))
    return tokens + len(message.get("reasoning", "")) // 4


def tool_tokens(tools: Iterable[ToolSpec]) -> int:
    return sum(_marked(f"{tool.name}{tool.description}{tool.input_schema}") for tool in tools)


def _marked(text: str) -> int:
    return text_tokens(text) + _MARKER_TOKENS
