"""Pieces of translation that several providers need."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields as dataclass_fields
from typing import Any, TypeAlias

from apollia_core.prompting.profiles import Profile
from apollia_core.prompting.schema_prompt import reply_instruction
from apollia_core.schemas.reading import subschemas
from apollia_core.types import Default, JsonSchema, Message, Request, Sampling, TokenLogprob, ToolSpec

Json: TypeAlias = dict[str, Any]

_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")
_SETTINGS = [setting.name for setting in dataclass_fields(Sampling)]
_WITHOUT_EFFECT = {
    **dict.fromkeys(("top_k", "min_p", "presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("top_p", "repeat_penalty"), 1),
}


def wire_name(name: str, limit: int = 64, *, letter_first: bool = False) -> str:
    """A tool name or call id in the alphabet that every provider takes; `mcp:files/read` is outside it."""
    lead = "_" if letter_first and (name[:1].isdigit() or name[:1] == "-") else ""
    if 0 < len(name) <= limit and not (lead or _UNSAFE.search(name)):
        return name
    return f"{(lead + _UNSAFE.sub('_', name))[: limit - 9]}_{digest(name)[:8]}"


def digest(*values: object) -> str:
    return hashlib.blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=16).hexdigest()


def present(**fields: object) -> Json:
    """The fields that have a value. Providers tell an absent field from a null or empty one."""
    return {name: value for name, value in fields.items() if value not in (None, [], {}, "")}


def refuse(setting: str, value: object, reason: str) -> None:
    """What the caller chose is sent or refused, never dropped."""
    if value is not None:
        raise ValueError(f"{setting} cannot be sent: {reason}")


def sampling_fields(sampling: Sampling, names: Mapping[str, str], api: str) -> Json:
    """The settings that the caller chose, under the `names` that this API has for them."""
    sent = {}
    for setting, value in chosen(sampling).items():
        if setting in names:
            sent[names[setting]] = value
        elif value != _WITHOUT_EFFECT.get(setting):
            refuse(setting, value, f"{api} has no such setting")
    return sent


def chosen(sampling: Sampling) -> Json:
    values = {name: getattr(sampling, name) for name in _SETTINGS}
    return {name: value for name, value in values.items() if not isinstance(value, Default | None)}


def with_reply_described(request: Request) -> Sequence[Message]:
    """The messages for a server that holds a reply to a schema, but does not show it to the model."""
    messages, choices = request.messages, request.pattern.choices if request.pattern else ()
    if not (request.describe_schema and messages and (request.schema is not None or choices)):
        return messages
    text = reply_instruction(request.schema, choices, Profile())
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


def token_logprobs(entries: Iterable[Json] | None) -> list[TokenLogprob]:
    """From the shape that OpenAI's APIs and Ollama share."""
    return [
        TokenLogprob(
            bytes(entry["bytes"]) if entry.get("bytes") else entry["token"].encode(errors="replace"),
            entry["logprob"],
            entry.get("id"),
            tuple(token_logprobs(entry.get("top_logprobs"))),
        )
        for entry in entries or ()
    ]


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
