"""A function's parameters as a JSON Schema, from its signature and docstring."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, get_type_hints
from weakref import WeakKeyDictionary

import docstring_parser
import pydantic

from apollia_core.schemas.annotations import Exact
from apollia_core.schemas.reading import normalised
from apollia_core.schemas.validation import describe_errors
from apollia_core.types import JsonSchema


class Parameters:
    """The arguments that a model may give a function. One named `ctx` is left for the harness."""

    def __init__(self, function: Callable[..., Any]) -> None:
        signature = inspect.signature(function)
        preset: set[str] = set()
        while isinstance(function, functools.partial):
            preset.update(function.keywords)
            function = function.func
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.takes_ctx = "ctx" in signature.parameters.keys() - preset
        docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        self.description = (docstring.description or "").strip()
        notes = {entry.arg_name: entry.description for entry in docstring.params}
        offered = [
            p
            for p in signature.parameters.values()
            if p.name != "ctx" and p.name not in preset and p.kind is not p.VAR_POSITIONAL
        ]
        try:
            self._model = _arguments_model(function, offered, notes)
            self.schema: JsonSchema = normalised(self._model.model_json_schema(schema_generator=Exact))
        except (NameError, pydantic.PydanticUserError) as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(f"tool {self.name!r} has a type with no JSON Schema: {reason}") from None
        del self.schema["title"]

    def bind(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Convert JSON arguments to the annotated types. The `ValueError` is written for the model."""
        try:
            text = json.dumps(arguments)
        except (TypeError, ValueError):  # The caller's own objects.
            text = None
        try:  # A strict type takes an enum or a date from JSON, but not from a Python string.
            values = self._model.model_validate_json(text) if text else self._model.model_validate(arguments)
        except pydantic.ValidationError as error:
            raise ValueError(describe_errors(error)) from None
        named = {key.removeprefix("arg_"): value for key, value in values.__dict__.items()}
        return named | (values.model_extra or {})


def _arguments_model(
    function: Callable[..., Any], offered: list[inspect.Parameter], notes: Mapping[str, str | None]
) -> type[pydantic.BaseModel]:
    namespace = getattr(inspect.unwrap(function), "__globals__", None) or vars(inspect.getmodule(function))
    fields: dict[str, Any] = {}
    open_ended = False
    for parameter in offered:
        name = parameter.name
        if parameter.kind is parameter.VAR_KEYWORD:
            open_ended = True
            continue
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise ValueError(f"a tool's arguments come by name, but {name!r} is positional-only")
        field: dict[str, Any] = {"alias": name}
        if notes.get(name):
            field["description"] = notes[name]
        annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
        # Resolved one by one, because `ctx` and the return type may name imports made only for typing.
        holder = type("Holder", (), {"__annotations__": {name: annotation}})
        annotation = get_type_hints(holder, namespace, {}, include_extras=True)[name]
        default = ... if parameter.default is parameter.empty else parameter.default
        # The prefix keeps names such as `json` and `_id` clear of pydantic's own.
        fields[f"arg_{name}"] = (Annotated[annotation, pydantic.Field(**field)], default)
    config = pydantic.ConfigDict(extra="allow" if open_ended else "forbid")
    return pydantic.create_model("Arguments", __config__=config, **fields)


_functions: WeakKeyDictionary[Callable[..., Any], Parameters] = WeakKeyDictionary()
_methods: WeakKeyDictionary[Callable[..., Any], Parameters] = WeakKeyDictionary()


def parameters(function: Callable[..., Any]) -> Parameters:
    """The `Parameters` of a function, built once for as long as it lives."""
    if inspect.ismethod(function):
        cache, key = _methods, function.__func__
    elif inspect.isfunction(function) or isinstance(function, functools.partial):
        cache, key = _functions, function
    else:
        return Parameters(function)
    if key not in cache:
        cache[key] = Parameters(function)
    return cache[key]
