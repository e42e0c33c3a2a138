"""The constraint on one tool call, in the forms that peers take.

llama.cpp's own conversion of a schema allows whitespace, which a model may spend tokens on. This
grammar has our fixed separators instead. It covers the schemas of `toolsets`, and no more.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass

from apollia_core.types import JsonSchema, ToolSpec

_RULES = r"""
string ::= "\"" ([^"\\\x00-\x1F\x7F] | "\\" (["\\bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
integer ::= "-"? ("0" | [1-9] [0-9]*)
number ::= integer ("." [0-9]+)? ([eE] [-+]? [0-9]+)?
boolean ::= "true" | "false"
"""


@dataclass(frozen=True, slots=True)
class Markup:
    """How a dialect writes one call: opening, `{"name": ..., "<arguments_key>": ...}`, closing."""

    opening: str = ""
    arguments_key: str = "arguments"
    closing: str = ""


def call_grammar(tools: Sequence[ToolSpec], markup: Markup) -> str:
    calls = " | ".join(
        _literal(f'{json.dumps(tool.name)}, "{markup.arguments_key}": ') + " " + _value(tool.input_schema)
        for tool in tools
    )
    opening, closing = _literal(markup.opening + '{"name": '), _literal("}" + markup.closing)
    return f"root ::= {opening} ({calls}) {closing}{_RULES}"


def call_schema(tools: Sequence[ToolSpec], markup: Markup) -> JsonSchema:
    def call(tool: ToolSpec) -> JsonSchema:
        arguments = tool.input_schema | {"additionalProperties": False}
        properties = {"name": {"const": tool.name}, markup.arguments_key: arguments}
        return {
            "type": "object",
            "properties": properties,
            "required": [*properties],
            "additionalProperties": False,
        }

    return {"anyOf": [call(tool) for tool in tools]}


def _value(schema: JsonSchema) -> str:
    if "enum" in schema:
        return "(" + " | ".join(_literal(json.dumps(choice)) for choice in schema["enum"]) + ")"
    if schema["type"] == "array":
        item = _value(schema["items"])
        return f'"[" ({item} (", " {item})*)? "]"'
    if schema["type"] == "object":  # Its first member is a required one.
        members = [
            f"({_literal((', ' if position else '') + json.dumps(name) + ': ')} {_value(member)})"
            + ("" if name in schema["required"] else "?")
            for position, (name, member) in enumerate(schema["properties"].items())
        ]
        return '"{" ' + " ".join(members) + ' "}"'
    return str(schema["type"])


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
