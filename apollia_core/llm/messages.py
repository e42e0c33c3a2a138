"""Turns messages in OpenAI's or Anthropic's shape into the one that backends see (`types.Message`)."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

from apollia_core.llm.content import image_from_base64, image_from_url, text
from apollia_core.schemas.limits import MAX_ARGUMENT_DEPTH, check_nesting
from apollia_core.types import Message

Block = Mapping[str, Any]


class Normalised(list[Message]):
    """Messages that are known to be in the backends' shape, and that `LlmProxy` takes unread.

    That keeps the cost of an agent's step independent of its history. In return the owner only appends;
    to rewrite the history it builds a new list.
    """

    __slots__ = ()


def normalise(messages: Iterable[Mapping[str, Any]]) -> Normalised:
    """Check `messages` and return a new list. A `ValueError` names the message at fault."""
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise ValueError(f"messages must be a list of dicts, not {type(messages).__name__}")
    result = Normalised()
    tool_names: dict[str, str] = {}  # by call id: a result need not repeat the name
    for index, message in enumerate(messages):
        try:
            result += _convert(message, tool_names)
        except ValueError as error:
            raise ValueError(f"messages[{index}]: {error}") from None
    return result


def _convert(message: Mapping[str, Any], tool_names: dict[str, str]) -> list[Message]:
    role = _mapping(message, "a message").get("role")
    if role == "assistant":
        return [_assistant(message, tool_names)]
    if role not in ("system", "developer", "user", "tool"):
        raise ValueError(f"role must be 'system', 'user', 'assistant' or 'tool', got {role!r}")
    content = message.get("content")
    if content is None:
        raise ValueError("content is missing")
    if role == "tool":
        return [_tool_result(message, "tool_call_id", tool_names)]
    if role != "user":
        return [{"role": "system", "content": _plain_text(content)}]
    if isinstance(content, str):
        return [{"role": "user", "content": _encodable(content)}]
    return _user(_blocks(content), tool_names)


def _user(blocks: list[Block], tool_names: dict[str, str]) -> list[Message]:
    if not blocks:
        raise ValueError("content is an empty list")
    result = [_tool_result(b, "tool_use_id", tool_names) for b in blocks if b.get("type") == "tool_result"]
    parts = [_text_or_image(b) for b in blocks if b.get("type") != "tool_result"]
    return [*result, {"role": "user", "content": _joined_unless_images(parts)}] if parts else result


def _joined_unless_images(parts: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    return parts if any(part["type"] == "image" for part in parts) else _plain_text(parts)


def _text_or_image(block: Block) -> dict[str, Any]:
    match block:
        case {"type": "text"}:
            return text(_string(block, "text"))
        case {"type": "image", "source": {"type": "base64", "data": data}}:
            return image_from_base64(data)
        case {"type": "image", "source": {"type": "url", "url": url}} | {
            "type": "image_url",
            "image_url": {"url": url} | url,
        }:
            return image_from_url(url)
        case {"type": "image" | "image_url"}:
            raise ValueError("an image block needs a base64 or URL source; see image_from_path")
    raise ValueError(f"this message cannot hold a block of type {block.get('type')!r}")


def _assistant(message: Mapping[str, Any], tool_names: dict[str, str]) -> Message:
    content = message.get("content")
    calls = [_openai_call(call) for call in _blocks(message.get("tool_calls") or [], "tool_calls")]
    reasoning = message.get("reasoning") or message.get("reasoning_content") or ""
    if not isinstance(reasoning, str):
        raise ValueError(f"reasoning must be a str, not {type(reasoning).__name__}")
    if content is None:
        if not calls:
            raise ValueError("content is missing")
        content = ""
    elif not isinstance(content, str):
        blocks, content = _blocks(content), []
        for block in blocks:
            if block.get("type") == "tool_use":
                calls.append(_call(_string(block, "id"), _string(block, "name"), block.get("input", {})))
            elif block.get("type") == "thinking":
                reasoning += _string(block, "thinking")
            elif block.get("type") != "redacted_thinking":
                content.append(block)

    result: Message = {"role": "assistant", "content": _plain_text(content)}
    if calls:
        result["tool_calls"] = calls
        tool_names.update((call["id"], call["function"]["name"]) for call in calls)
    if reasoning:
        result["reasoning"] = reasoning
    if state := message.get("provider_state"):
        result["provider_state"] = _mapping(state, "provider_state")
        check_nesting(state, "provider_state", 2 * MAX_ARGUMENT_DEPTH)  # It may hold the calls.
    return result


def _openai_call(call: Block) -> dict[str, Any]:
    function = _mapping(call.get("function"), "a tool call's 'function'")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"a tool call's arguments are not JSON: {error}") from None
    return _call(_string(call, "id"), _string(function, "name"), arguments)


def _call(call_id: str, name: str, arguments: object) -> dict[str, Any]:
    function = {"name": name, "arguments": dict(_mapping(arguments, "a tool call's arguments"))}
    check_nesting(function["arguments"], f"the call of {name!r}", MAX_ARGUMENT_DEPTH)
    return {"id": call_id, "type": "function", "function": function}


def _tool_result(result: Block, id_key: str, tool_names: dict[str, str]) -> Message:
    call_id = _string(result, id_key)
    if call_id not in tool_names:
        raise ValueError(f"{id_key} {call_id!r} matches no earlier tool call")
    content = result.get("content", "")
    if not isinstance(content, str):
        content = _joined_unless_images([_text_or_image(block) for block in _blocks(content)])
    return {
        "role": "tool",
        "tool_call_id": call_id,
        "name": tool_names[call_id],
        "content": _encodable(content) if isinstance(content, str) else content,
        "is_error": bool(result.get("is_error")),
    }


def _plain_text(content: object) -> str:
    if isinstance(content, str):
        return _encodable(content)
    blocks = _blocks(content)
    for block in blocks:
        if block.get("type") != "text":
            raise ValueError(f"only text can go here, not a block of type {block.get('type')!r}")
    return "\n\n".join(_string(block, "text") for block in blocks)


def _blocks(value: object, what: str = "content that is not a str") -> list[Block]:
    if not isinstance(value, list | tuple):
        raise ValueError(f"{what} must be a list, not {type(value).__name__}")
    return [_mapping(block, "a block") for block in value]


def _mapping(value: object, what: str) -> Mapping[str, Any]:
    if not isinstance(value, dict | Mapping):  # dict first: it is the cheaper test
        raise ValueError(f"{what} must be a dict, not {type(value).__name__}")
    return value


def _string(block: Block, key: str) -> str:
    value = block.get(key)
    if not isinstance(value, str):
        raise ValueError(f"{key!r} must be a str, not {type(value).__name__}")
    return _encodable(value)


def _encodable(value: str) -> str:
    if not value.isascii():
        value.encode()  # A lone surrogate raises here, as a ValueError, and not deep in a backend.
    return value
