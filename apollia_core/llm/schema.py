"""`schema=`: a JSON Schema or a pydantic model, and the check of a reply against it."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from apollia_core.errors import IncompleteOutput
from apollia_core.schemas.validation import describe_errors, validator_for
from apollia_core.types import JsonSchema, LlmResponse

if TYPE_CHECKING:
    from jsonschema.protocols import Validator
    from pydantic import BaseModel


@dataclass(frozen=True, slots=True)
class OutputSchema:
    json_schema: JsonSchema
    _load: Callable[[str], Any]

    def parse(self, response: LlmResponse) -> Any:
        if response.stop_reason != "end_turn":
            raise IncompleteOutput(
                f"the reply ended ({response.stop_reason}) before its JSON was complete", response
            )
        try:
            return self._load(response.content)
        except (ValueError, RecursionError) as error:
            raise IncompleteOutput(f"the reply does not fit the schema: {error}", response) from error


def output_schema(schema: object) -> OutputSchema:
    if isinstance(schema, Mapping):
        return OutputSchema(dict(schema), functools.partial(_load_json, validator_for(dict(schema))))
    from pydantic import BaseModel  # Slow to import, and a caller who has a model has done so.

    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return _from_model(schema)
    raise ValueError(f"schema must be a JSON Schema dict or a pydantic model, not {type(schema).__name__}")


@functools.lru_cache(maxsize=128)
def _from_model(model: type[BaseModel]) -> OutputSchema:
    import pydantic

    def load(content: str) -> BaseModel:
        try:
            return model.model_validate_json(content)
        except pydantic.ValidationError as error:
            raise ValueError(describe_errors(error)) from error

    try:
        return OutputSchema(model.model_json_schema(), load)
    except pydantic.PydanticUserError as error:
        raise ValueError(f"{model.__name__} has no JSON Schema: {error.message}") from None


def _load_json(validator: Validator, content: str) -> Any:
    from referencing.exceptions import Unresolvable

    value = json.loads(content)
    try:
        error = next(iter(validator.iter_errors(value)), None)
    except Unresolvable as unresolved:
        raise ValueError(f"the schema's $ref {unresolved.ref!r} points outside it") from None
    if error is not None:
        raise ValueError(f"{error.json_path}: {error.message}")
    return value
