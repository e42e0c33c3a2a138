"""Writes calls in a syntax: the parser's inverse."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from apollia_core.toolcalls.dialects import Syntax, pieces
from apollia_core.types import ToolCall


def write_calls(syntax: Syntax, calls: Sequence[ToolCall]) -> str:
    written = (_write_call(syntax, call, index) for index, call in enumerate(calls))
    return syntax.open + (syntax.separator or "").join(written) + syntax.close


def write_value(syntax: Syntax, value: Any) -> str:
    """An argument's value, as it stands inside a call."""
    if syntax.notation == "keywords":
        return _python(value, syntax.quote)
    if syntax.notation == "fields":
        return _fields(value, syntax.quote)
    return value if syntax.notation == "parameters" and isinstance(value, str) else write_json(value)


def write_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _fill(pattern: str, **slots: str) -> str:
    return "".join(literal + slots.get(slot, "") for literal, slot in pieces(pattern))


def _write_call(syntax: Syntax, call: ToolCall, index: int) -> str:
    items = call.arguments.items()
    match syntax.notation:
        case "object":
            arguments = write_json({"name": call.name, syntax.arguments_key: call.arguments})
        case "keywords":
            arguments = "(" + ", ".join(f"{key}={write_value(syntax, value)}" for key, value in items) + ")"
        case "parameters":
            arguments = "".join(
                _fill(
                    syntax.parameter,
                    key=key,
                    value=write_value(syntax, value),
                    is_string=write_json(isinstance(value, str)),
                )
                for key, value in items
            )
        case _:
            arguments = write_value(syntax, call.arguments)
    return _fill(syntax.call, name=call.name, id=call.id, index=str(index), **{syntax.notation: arguments})


def _python(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_python(k, quote)}: {_python(v, quote)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_python(item, quote) for item in value) + "]"
    return write_json(value) if isinstance(value, str) and quote == '"' else repr(value)


def _fields(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        fields = (f"{field_key(key)}:{_fields(value[key], quote)}" for key in sorted(value, key=str.lower))
        return "{" + ",".join(fields) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_fields(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) and quote not in value else write_json(value)


def field_key(key: str) -> str:
    """A key of `$fields`: bare unless it would be misread."""
    return key if key.replace("-", "_").isidentifier() else write_json(key)
