"""JSON Schema validators, and how a failed validation is reported."""

from __future__ import annotations

import functools
import json
from typing import TYPE_CHECKING

from apollia_core.types import JsonSchema

if TYPE_CHECKING:
    from jsonschema.protocols import Validator
    from pydantic import ValidationError


def validator_for(schema: JsonSchema) -> Validator:
    """A validator that never fetches a `$ref`. A malformed schema is a `ValueError`."""
    try:
        return _validator(json.dumps(schema))
    except (TypeError, RecursionError) as error:
        raise ValueError(f"the schema is not usable JSON: {error}") from None


@functools.lru_cache(maxsize=1024)
def _validator(schema_text: str) -> Validator:
    import jsonschema  # Slow to import, and many programs never give a raw schema.
    import referencing

    schema = json.loads(schema_text)
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"invalid JSON Schema at {error.json_path}: {error.message}") from None
    validator: Validator = kind(
        schema, registry=referencing.Registry(), format_checker=jsonschema.FormatChecker()
    )
    return validator


def describe_errors(error: ValidationError) -> str:
    """Name each field and its fault. The values are left out: they may be long, or secret."""
    return "; ".join(f"{'.'.join(map(str, e['loc'])) or 'value'}: {e['msg']}" for e in error.errors())
