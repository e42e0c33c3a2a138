"""Checks values against normalised schemas, and says what is wrong."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from apollia_core.schemas.formats import FORMATS
from apollia_core.types import JsonSchema, ToolCall, ToolSpec

if TYPE_CHECKING:
    from jsonschema_rs import Draft202012Validator
    from jsonschema_rs import ValidationError as SchemaError
    from pydantic import ValidationError


def validator_for(schema: JsonSchema) -> Draft202012Validator:
    """A validator that never fetches a `$ref`. A malformed schema is a `ValueError`."""
    return _validator(json.dumps(schema))


@functools.lru_cache(maxsize=1024)
def _validator(schema_text: str) -> Draft202012Validator:
    import jsonschema_rs  # Slow to import, and plain chat never needs it.

    formats: dict[str, Callable[[str], bool]]
    formats = dict.fromkeys(jsonschema_rs.known_formats(jsonschema_rs.Draft202012), lambda _: True)
    formats |= {name: functools.partial(_matches, known.pattern) for name, known in FORMATS.items()}
    try:
        return jsonschema_rs.Draft202012Validator(
            json.loads(schema_text), formats=formats, validate_formats=True, offline=True
        )
    except jsonschema_rs.ValidationError as error:
        raise ValueError(f"invalid JSON Schema at {_described(error)}") from None


def _matches(pattern: str, text: str) -> bool:
    return re.fullmatch(pattern, text, re.ASCII) is not None


def misfit(schema: JsonSchema, value: Any) -> str | None:
    """Where and how `value` does not fit, or None if it does."""
    error = next(validator_for(schema).iter_errors(value), None)
    return None if error is None else _described(error)


def _described(error: SchemaError) -> str:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error.instance_path)
    message = error.message
    return f"${path}: {message if len(message) < 300 else f'{message[:140]} [...] {message[-140:]}'}"


def check_call(call: ToolCall, tools: Sequence[ToolSpec]) -> str | None:
    """Why a parsed call must not run, or None if it may."""
    tool = next((tool for tool in tools if tool.name == call.name), None)
    if tool is None:
        return f"there is no tool named {call.name!r}"
    try:
        problem = misfit(tool.input_schema, call.arguments)
    except ValueError as failure:
        return f"the schema of {call.name} cannot be checked: {failure}"
    return problem and f"the arguments of {call.name} do not fit its schema at {problem}"


def describe_errors(error: ValidationError) -> str:
    """Name each field and its fault. The values are left out: they may be long, or secret."""
    return "; ".join(f"{'.'.join(map(str, e['loc'])) or 'value'}: {e['msg']}" for e in error.errors())
