"""JSON Schemas for Python types that say all that pydantic will check, so that a grammar can hold it."""

from __future__ import annotations

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from apollia_core.schemas.formats import OFFSET
from apollia_core.schemas.patterns import members, parts
from apollia_core.types import JsonSchema

_DECIMAL = r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d{1,4})?"
_LETTERS = r"\p{L}\p{M}\p{Nd}\p{Pc}"  # what `\w` means to pydantic; to JSON Schema it is ASCII
_ZONES = {"aware": f"{OFFSET}$", "naive": r"^(?:[^T]*T)?[\d:.]*$"}
_KEYS = {"int": r"^-?(?:0|[1-9]\d*)$", "float": f"^{_DECIMAL}$", "bool": "^(?:true|false)$"}


class Exact(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # Titles repeat the names, and the model would pay for them in every prompt.

    def str_schema(self, schema: Any) -> JsonSchema:
        result = super().str_schema(schema)
        return result | ({"pattern": _with_letters(result["pattern"])} if "pattern" in result else {})

    def datetime_schema(self, schema: Any) -> JsonSchema:
        return _matching(super().datetime_schema(schema), _ZONES.get(schema.get("tz_constraint")))

    def decimal_schema(self, schema: Any) -> JsonSchema:
        return _as_text_too(super().decimal_schema(schema), f"^{_DECIMAL}$")

    def fraction_schema(self, schema: Any) -> JsonSchema:
        return _as_text_too(super().fraction_schema(schema), r"^-?\d+(?:/[1-9]\d*|\.\d+)?$")

    def complex_schema(self, schema: Any) -> JsonSchema:
        unsigned = _DECIMAL.removeprefix("[+-]?")
        return _matching(super().complex_schema(schema), f"^{_DECIMAL}(?:j|[+-]{unsigned}j)?$")

    def url_schema(self, schema: Any) -> JsonSchema:
        schemes = "|".join(schema.get("allowed_schemes") or ()).replace("+", r"\+")
        return _matching(super().url_schema(schema), schemes and f"^(?:{schemes})://")

    def set_schema(self, schema: Any) -> JsonSchema:
        return self.list_schema(schema)  # pydantic takes repeats, and no grammar can rule them out.

    def frozenset_schema(self, schema: Any) -> JsonSchema:
        return self.list_schema(schema)

    def dict_schema(self, schema: Any) -> JsonSchema:
        result = super().dict_schema(schema)
        if "patternProperties" in result:
            result.setdefault("additionalProperties", False)
        elif pattern := _KEYS.get(schema.get("keys_schema", {}).get("type")):
            result["propertyNames"] = {"pattern": pattern}
        return result


def _matching(schema: JsonSchema, pattern: str | None) -> JsonSchema:
    return {"pattern": pattern} | schema if pattern else schema


def _as_text_too(schema: JsonSchema, pattern: str) -> JsonSchema:
    if "anyOf" not in schema:
        return schema
    return schema | {
        "anyOf": [_matching(o, pattern) if o["type"] == "string" else o for o in schema["anyOf"]]
    }


def _with_letters(pattern: str) -> str:
    def widened(part: str) -> str:
        if len(part) > 1 and part[0] == "[":
            opening, listed = members(part)
            return opening + "".join(_LETTERS if member == r"\w" else member for member in listed) + "]"
        return {r"\w": f"[{_LETTERS}]", r"\W": f"[^{_LETTERS}]"}.get(part, part)

    return "".join(map(widened, parts(pattern)))
