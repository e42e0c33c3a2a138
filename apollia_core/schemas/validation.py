"""Checks values against normalised schemas, and says what is wrong."""

from __future__ import annotations

import functools
import json
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from apollia_core.schemas.caching import cached_by_size
from apollia_core.schemas.formats import FORMATS
from apollia_core.schemas.limits import MAX_BACKTRACKS, MAX_LEAST_MATCH, MAX_PATTERN_SECONDS
from apollia_core.schemas.patterns import least_length
from apollia_core.schemas.reading import subschemas
from apollia_core.schemas.work import Work
from apollia_core.types import JsonSchema, ToolCall, ToolSpec

if TYPE_CHECKING:
    from jsonschema_rs import Draft202012Validator
    from jsonschema_rs import ValidationError as SchemaError
    from pydantic import ValidationError

_DESCRIBED_CHECKS = 20_000  # An error keeps the reason for each check that failed.


def validator_for(schema: JsonSchema) -> Draft202012Validator:
    """A validator that never fetches a `$ref`. A malformed schema is a `ValueError`."""
    return _compiled(json.dumps(schema))[0]


@cached_by_size
def _compiled(schema_text: str) -> tuple[Draft202012Validator, Work | None]:
    schema = json.loads(schema_text)
    nodes = subschemas(schema) if isinstance(schema, dict) else []
    work = None
    if any("$ref" in node or "$dynamicRef" in node for node in nodes):
        work = Work(schema, nodes)
        work.of(None, nodes)
    patterns = {pattern for node in nodes if isinstance(pattern := node.get("pattern"), str)}
    patterns.update(*(listed for node in nodes if isinstance(listed := node.get("patternProperties"), dict)))
    # The compiler would find that out too, after filling tens of megabytes that glibc then keeps.
    if any(least_length(pattern) > MAX_LEAST_MATCH for pattern in patterns):
        raise ValueError(f"a pattern matches only texts of more than {MAX_LEAST_MATCH:,} characters")
    if len(patterns) > 1:  # One at a time first, since other threads can run in between.
        deadline = time.thread_time() + MAX_PATTERN_SECONDS
        for pattern in patterns:
            with suppress(ValueError):
                _new_validator({"pattern": pattern})
            if time.thread_time() > deadline:
                raise ValueError(f"the schema's patterns take more than {MAX_PATTERN_SECONDS} s to compile")
    return _new_validator(schema), work


def _new_validator(schema: JsonSchema) -> Draft202012Validator:
    import jsonschema_rs  # Slow to import, and plain chat never needs it.

    formats: dict[str, Callable[[str], bool]]
    formats = dict.fromkeys(jsonschema_rs.known_formats(jsonschema_rs.Draft202012), lambda _: True)
    formats |= {name: functools.partial(_matches, known.pattern) for name, known in FORMATS.items()}
    options = jsonschema_rs.FancyRegexOptions(backtrack_limit=MAX_BACKTRACKS)
    try:
        return jsonschema_rs.Draft202012Validator(
            schema, formats=formats, validate_formats=True, offline=True, pattern_options=options
        )
    except jsonschema_rs.ValidationError as error:
        raise ValueError(f"invalid JSON Schema at {_described(error)}") from None


def _matches(pattern: str, text: str) -> bool:
    return re.fullmatch(pattern, text, re.ASCII) is not None


def misfit(schema: JsonSchema, value: Any) -> str | None:
    """Where and how `value` does not fit, or None if it does."""
    import jsonschema_rs

    validator, work = _compiled(json.dumps(schema))
    if work and work.of(value) > _DESCRIBED_CHECKS:
        return None if validator.is_valid(value) else "$: it fits none of the forms that are allowed"
    try:
        validator.validate(value)
    except jsonschema_rs.ValidationError as error:
        return _described(error)
    return None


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
