"""An MCP tool's result as text and images."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from mcp import types

from apollia_core.harness.tools.tool import Output, ToolError
from apollia_core.llm.content import image_from_base64


def output_of(result: types.CallToolResult) -> Output:
    parts = [_text(block) for block in result.content]
    text = content = "\n".join(parts)
    structured = result.structured_content
    if structured is not None and not _repeats(structured, parts):
        text = "\n".join([*filter(None, parts), json.dumps(structured, ensure_ascii=False)])
    if result.is_error:
        raise ToolError(text or "the tool failed")
    return Output(text, content or text, structured, tuple(filter(None, map(_image, result.content))))


def _image(block: types.ContentBlock) -> dict[str, Any] | None:
    with suppress(ValueError):  # One that no backend could read stays a name.
        return image_from_base64(block.data) if isinstance(block, types.ImageContent) else None
    return None


def _repeats(structured: object, parts: list[str]) -> bool:
    """Servers often send one value both ways, and wrap it under one key if it is not an object."""
    values = [_parsed(part) for part in parts]
    if structured in values:
        return True
    match structured:
        case {"result": inner, **rest} | {"content": inner, **rest} if parts and not rest:
            return inner in (*parts, *values, parts, values)
    return False


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _text(block: types.ContentBlock) -> str:
    """Other content than text is named in its place."""
    match block:
        case types.TextContent(text=text):
            return text
        case types.EmbeddedResource(resource=types.TextResourceContents(uri=uri, text=text)):
            return f"[resource: {uri}]\n{text}"
        case types.EmbeddedResource(resource=blob):
            return f"[resource: {blob.uri}, binary content, not shown]"
        case types.ResourceLink():
            details = [str(block.uri), block.name, block.title, block.description, block.mime_type]
            return f"[resource: {', '.join(filter(None, details))}]"
    return f"[{block.type} content, not shown]"
