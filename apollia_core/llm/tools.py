"""What a model is told about a tool: read from a descriptor, or from a signature and a docstring."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from apollia_core.schemas.reading import normalised
from apollia_core.schemas.validation import validator_for
from apollia_core.types import JsonSchema, ToolSpec

ToolLike: TypeAlias = Callable[..., Any] | Mapping[str, Any] | ToolSpec

_NAME = re.compile(r"[\w.:/-]+")


class ToolSpecs(tuple[ToolSpec, ...]):
    """Tools that were checked together, and that `LlmProxy` does not check again."""

    __slots__ = ()


def tool_specs(tools: Iterable[ToolLike]) -> ToolSpecs:
    if isinstance(tools, ToolSpecs):
        return tools
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
        raise ValueError(f"tools must be a list, not {type(tools).__name__}")
    by_name: dict[str, ToolSpec] = {}
    for spec in map(tool_spec, tools):
        if spec.name in by_name:
            raise ValueError(f"two tools are named {spec.name!r}")
        by_name[spec.name] = spec
    return ToolSpecs(by_name.values())


def tool_spec(tool: ToolLike) -> ToolSpec:
    """Describe a function or a descriptor."""
    if isinstance(tool, ToolSpec):
        return ToolSpec(tool.name, tool.description, _read(tool.name, tool.input_schema, check=False))
    if isinstance(tool, Mapping):
        return _from_descriptor(tool)
    if not callable(tool):
        raise ValueError(f"a tool is a function or a descriptor, not {type(tool).__name__}")
    from apollia_core.llm.parameters import parameters  # pydantic is slow to import.

    described = parameters(tool)
    label = getattr(tool, "tool_label", {})  # left by @tool
    name = _checked_name(label.get("name", described.name))
    return ToolSpec(name, label.get("description", described.description), described.schema)


def _from_descriptor(descriptor: Mapping[str, Any]) -> ToolSpec:
    if isinstance(descriptor.get("function"), Mapping):  # OpenAI's wrapper, whose description is optional
        descriptor = {"description": "", **descriptor["function"]}
    name = _checked_name(descriptor.get("name"))
    if not isinstance(description := descriptor.get("description"), str):
        raise ValueError(f"tool {name!r} needs a 'description'")
    schema = descriptor.get("parameters") or descriptor.get("input_schema") or {"properties": {}}
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise ValueError(f"the schema of tool {name!r} must describe an object")
    return ToolSpec(name, description, _read(name, {"type": "object", **schema}, check=True))


def _read(name: str, schema: JsonSchema, *, check: bool) -> JsonSchema:
    """Without `check`, a malformed schema fails only its own tool's calls: it may be some server's."""
    try:
        schema = normalised(schema)
        if check:
            validator_for(schema)
    except ValueError as error:
        raise ValueError(f"tool {name!r}: {error}") from None
    return schema


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f"a tool needs a 'name' made of letters, digits and _ . : / -, got {name!r}")
    return name
