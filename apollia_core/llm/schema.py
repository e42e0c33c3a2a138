"""`schema=`: a JSON Schema or a type that pydantic knows, and the check of a reply against it."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from apollia_core.errors import IncompleteOutput
from apollia_core.schemas.reading import normalised
from apollia_core.schemas.validation import describe_errors, misfit, validator_for
from apollia_core.types import JsonSchema, LlmResponse


@dataclass(frozen=True, slots=True)
class OutputSchema:
    json_schema: JsonSchema
    _load: Callable[[str], Any]
    begun: str = ""  # the last message, if it is the assistant's

    def parse(self, response: LlmResponse) -> Any:
        if response.stop_reason != "end_turn":
            raise IncompleteOutput(
                f"the reply ended ({response.stop_reason}) before its JSON was complete", response
            )
        if self.begun:  # Some providers start afresh instead.
            with suppress(ValueError, RecursionError):
                return self._load(self.begun + response.content)
        try:
            return self._load(response.content)
        except (ValueError, RecursionError) as error:
            raise IncompleteOutput(f"the reply does not fit the schema: {error}", response) from error


def output_schema(schema: object) -> OutputSchema:
    if isinstance(schema, Mapping):
        read = normalised(dict(schema))
        validator_for(read)
        return OutputSchema(read, functools.partial(_load_json, read))
    if not isinstance(schema, type) and type(schema).__module__ not in (
        "types",
        "typing",
        "typing_extensions",
    ):
        raise ValueError(f"schema must be a JSON Schema dict or a type, not {type(schema).__name__}")
    try:
        return _from_type(schema, repr(schema))
    except TypeError:  # Its metadata cannot be hashed.
        return _from_type.__wrapped__(schema, "")


@functools.lru_cache(maxsize=128)
def _from_type(kind: Any, _spelling: str) -> OutputSchema:
    """Unions and literals are equal in any order, which `_spelling` tells apart."""
    import pydantic  # Slow to import.

    from apollia_core.schemas.annotations import Exact

    def load(content: str) -> Any:
        try:
            return adapter.validate_json(content)
        except pydantic.ValidationError as error:
            raise ValueError(describe_errors(error)) from error

    try:
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(kind)
        return OutputSchema(normalised(adapter.json_schema(schema_generator=Exact)), load)
    except pydantic.PydanticUserError as error:
        reason = error.message.partition("\n")[0]
        raise ValueError(f"{getattr(kind, '__name__', kind)} has no JSON Schema: {reason}") from None


def _load_json(schema: JsonSchema, content: str) -> Any:
    value = json.loads(content)
    if problem := misfit(schema, value):
        raise ValueError(problem)
    return value
