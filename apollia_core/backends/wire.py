"""Pieces of translation that several providers need."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

from apollia_core.prompting.profiles import Profile
from apollia_core.prompting.schema_prompt import described
from apollia_core.schemas.reading import subschemas
from apollia_core.types import JsonSchema, Message, Request, ToolSpec

Json: TypeAlias = dict[str, Any]

_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")


def wire_name(name: str, limit: int = 64) -> str:
    """A tool name or call id in the alphabet that every provider takes; `mcp:files/read` is outside it."""
    if 0 < len(name) <= limit and not _UNSAFE.search(name):
        return name
    return f"{_UNSAFE.sub('_', name)[: limit - 9]}_{digest(name)[:8]}"


def digest(*values: object) -> str:
    return hashlib.blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=16).hexdigest()


def present(**fields: object) -> Json:
    """The fields that have a value. Providers tell an absent field from a null or empty one."""
    return {name: value for name, value in fields.items() if value not in (None, [], {}, "")}


def refuse(setting: str, value: object, reason: str) -> None:
    """What the caller chose is sent or refused, never dropped."""
    if value is not None:
        raise ValueError(f"{setting} cannot be sent: {reason}")


def with_schema_described(request: Request) -> Sequence[Message]:
    """The messages for a server that holds a reply to a schema, but does not show it to the model."""
    messages = request.messages
    if request.schema is None or not request.describe_schema:
        return messages
    text = described(request.schema, Profile())
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]


def function(tool: ToolSpec, schema_key: str = "parameters") -> Json:
    return present(name=wire_name(tool.name), description=tool.description) | {schema_key: tool.input_schema}


def chosen_tool(request: Request) -> str | None:
    """The wire name of the one tool that the model must call."""
    return None if request.tool_choice in ("auto", "none", "required") else wire_name(request.tool_choice)


def result_text(message: Json) -> str:
    """A tool's result, for providers that have no flag for a failure."""
    content: str = message["content"]
    marked = content[:5].lower() == "error"
    return f"Error: {content}" if message.get("is_error") and not marked else content


def image_url(block: Json) -> str:
    source = block["source"]
    return source.get("url") or f"data:{source['media_type']};base64,{source['data']}"


def nested(schema: JsonSchema, pointer: str) -> JsonSchema:
    """A copy of `schema` whose references still hold once it sits at `pointer` inside another."""
    copy: JsonSchema = json.loads(json.dumps(schema))
    for node in subschemas(copy):
        if node.get("$ref", "").startswith("#"):
            node["$ref"] = pointer + node["$ref"][1:]
    return copy


def closed_object(**properties: JsonSchema) -> JsonSchema:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
