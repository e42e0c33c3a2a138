"""Tells the model what its reply must look like. A grammar alone leaves it to guess what keys mean."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from string import Template
from typing import Any

from apollia_core.prompting.profiles import Profile
from apollia_core.prompting.turns import Turn
from apollia_core.schemas.formats import FORMATS
from apollia_core.schemas.reading import rewritten
from apollia_core.schemas.types import alternatives
from apollia_core.toolcalls.writing import write_json
from apollia_core.types import JsonSchema

_OUTLINED = {"type", "enum", "const", "format", "title", "description"}


def reply_instruction(schema: JsonSchema | None, choices: Sequence[str], profile: Profile) -> str:
    if choices:
        return Template(profile.choices_prompt).safe_substitute(choices="\n".join(choices))
    return "" if schema is None else described(schema, profile)


def with_instruction(turns: Sequence[Turn], text: str) -> list[Turn]:
    """It ends the system message, so that requests with one schema share its tokens in the cache."""
    if turns and turns[0].role == "system":
        return [replace(turns[0], text=f"{turns[0].text}\n\n{text}".lstrip("\n")), *turns[1:]]
    return [Turn("system", text), *turns]


def described(schema: JsonSchema, profile: Profile) -> str:
    if all(_is_plain_value(option) for option in alternatives(schema, schema)):
        return Template(profile.value_prompt).safe_substitute(form=_form(schema, {}))
    hints: dict[str, None] = {}

    def note_format(node: JsonSchema) -> JsonSchema:
        if (known := FORMATS.get(node.get("format", ""))) and known.hint:
            hints[f"Write every {node['format']} as {known.hint}."] = None
        return {keyword: value for keyword, value in node.items() if keyword not in ("title", "default")}

    written = write_json(rewritten(schema, note_format))
    text = Template(profile.schema_prompt).safe_substitute(schema=written, form=_form(schema, schema))
    return "\n".join([text, *hints])


def _is_plain_value(schema: JsonSchema) -> bool:
    """Its outline says it all. Shown the schema too, a small model copies that."""
    kind = schema.get("type", "string" if schema.keys() & {"enum", "const"} else "object")
    return kind not in ("object", "array") and schema.keys() <= _OUTLINED


def _form(schema: Any, root: JsonSchema) -> str:
    """An outline of the value, such as `{"due": "YYYY-MM-DD" or null}`."""
    if isinstance(schema, dict) and "$ref" in schema:
        return "..."
    options = [_plain_form(option, root) for option in alternatives(schema, {})]
    note = schema.get("description") if isinstance(schema, dict) and schema is not root else None
    return " or ".join(dict.fromkeys(options)) + (f" ({note})" if note else "")


def _plain_form(schema: JsonSchema, root: JsonSchema) -> str:
    if "const" in schema or "enum" in schema:
        return " or ".join(map(write_json, schema.get("enum") or [schema.get("const")]))
    if (known := FORMATS.get(schema.get("format", ""))) and known.hint:
        return f'"{known.hint}"'
    if properties := schema.get("properties"):
        return "{" + ", ".join(f"{write_json(key)}: {_form(p, root)}" for key, p in properties.items()) + "}"
    if items := schema.get("prefixItems"):
        return "[" + ", ".join(_form(item, root) for item in items) + "]"
    if schema.get("items"):
        return f"[{_form(schema['items'], root)}, ...]"
    return str(schema.get("type", "..."))
