"""The limits on what a request holds, JSON Schema validators, and how a failed validation is reported."""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING
from urllib.parse import urljoin

from apollia_core.types import JsonSchema, ToolCall, ToolSpec

if TYPE_CHECKING:
    from jsonschema.protocols import Validator
    from pydantic import ValidationError

MAX_PROMPT_CHARACTERS = 50_000_000  # Over ten million tokens.
MAX_SCHEMA_DEPTH = 100  # llguidance reads no JSON past 128.
MAX_SCHEMA_VALUES = 200_000
MAX_ARGUMENT_DEPTH = 256  # The tool-call parser's, so that any call that it reads can be sent back.

_CONTAINERS = (dict, list, tuple)


def check_nesting(value: object, what: str, max_depth: int, max_values: float = math.inf) -> None:
    """Refuse JSON data that would exhaust the stack of what reads it next. A cycle is too deep."""
    pending, values = [(value, 1)], 0
    while pending:
        container, depth = pending.pop()
        if not isinstance(container, _CONTAINERS):
            continue
        if depth > max_depth:
            raise ValueError(f"{what} is nested more than {max_depth} levels deep")
        if (values := values + len(container)) > max_values:
            raise ValueError(f"{what} holds more than {max_values:,} values")
        items = container.values() if isinstance(container, dict) else container
        pending += [(item, depth + 1) for item in items if isinstance(item, _CONTAINERS)]


def check_schema_size(schema: JsonSchema) -> None:
    check_nesting(schema, "the schema", MAX_SCHEMA_DEPTH, MAX_SCHEMA_VALUES)


def validator_for(schema: JsonSchema) -> Validator:
    """A validator that never fetches a `$ref`. A malformed or oversized schema is a `ValueError`."""
    check_schema_size(schema)
    try:
        return _validator(json.dumps(schema))
    except TypeError as error:
        raise ValueError(f"the schema is not usable JSON: {error}") from None


@functools.lru_cache(maxsize=1024)
def _validator(schema_text: str) -> Validator:
    import jsonschema  # Slow to import, and many programs never give a raw schema.
    import referencing

    schema = json.loads(schema_text)
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    rules = _flat_meta_schema() if kind is jsonschema.Draft202012Validator else kind.META_SCHEMA
    for error in kind(rules, format_checker=kind.FORMAT_CHECKER).iter_errors(schema):
        raise ValueError(f"invalid JSON Schema at {error.json_path}: {error.message}")
    validator: Validator = kind(
        schema, registry=referencing.Registry(), format_checker=jsonschema.FormatChecker()
    )
    return validator


@functools.cache
def _flat_meta_schema() -> JsonSchema:
    """Draft 2020-12's rules as one schema. As published, they cost seven lookups for each subschema."""
    from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]

    address = "https://json-schema.org/draft/2020-12/schema"
    root = REGISTRY.contents(address)
    parts = [root, *(REGISTRY.contents(urljoin(address, part["$ref"])) for part in root["allOf"])]
    merged = {
        keyword: {name: rule for part in parts for name, rule in part.get(keyword, {}).items()}
        for keyword in ("properties", "$defs")
    }
    text = json.dumps({"type": root["type"], **merged}).replace('"$dynamicRef": "#meta"', '"$ref": "#"')
    flat: JsonSchema = json.loads(re.sub(r'"meta/\w+#', '"#', text))
    return flat


def describe_errors(error: ValidationError) -> str:
    """Name each field and its fault. The values are left out: they may be long, or secret."""
    return "; ".join(f"{'.'.join(map(str, e['loc'])) or 'value'}: {e['msg']}" for e in error.errors())


def check_call(call: ToolCall, tools: Sequence[ToolSpec]) -> str | None:
    """Why a parsed call must not run, or None if it may."""
    from jsonschema.exceptions import best_match  # Slow to import, and plain chat never needs it.

    tool = next((tool for tool in tools if tool.name == call.name), None)
    if tool is None:
        return f"there is no tool named {call.name!r}"
    try:
        error = best_match(validator_for(tool.input_schema).iter_errors(call.arguments))
    except Exception as failure:  # jsonschema raises all sorts for a schema that it cannot apply.
        return f"the schema of {call.name} cannot be checked: {failure}"
    if error is None:
        return None
    return f"the arguments of {call.name} do not fit its schema at {error.json_path}: {error.message[:300]}"
