"""What lies under a wrapped function, so that a tool keeps its options and presets."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any


def layers(function: Callable[..., Any]) -> list[Any]:
    """`function` and all that it wraps, outermost first."""
    found: list[Any] = [function]
    for layer in found:
        inner = [layer.func if isinstance(layer, partial) else None, getattr(layer, "__wrapped__", None)]
        if inspect.isfunction(type(layer).__call__):
            inner.append(type(layer).__call__)
        elif inspect.isfunction(layer) and layer.__code__.co_flags & inspect.CO_VARKEYWORDS:
            inner += _enclosed_tools(layer)  # A decorator written without functools.wraps.
        for candidate in inner:
            if candidate is not None and all(candidate is not known for known in found):
                found.append(candidate)
    return found


def marks(function: Callable[..., Any], attribute: str) -> dict[str, Any]:
    """What `@tool` left on any layer. An outer layer wins."""
    tables = [getattr(layer, attribute, None) for layer in reversed(layers(function))]
    return {key: value for table in tables if isinstance(table, dict) for key, value in table.items()}


def presets(function: Callable[..., Any]) -> set[str]:
    """The keywords that a `partial` has fixed."""
    return {name for layer in layers(function) if isinstance(layer, partial) for name in layer.keywords}


def _enclosed_tools(function: Any) -> list[Any]:
    try:
        enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # A name that is not assigned yet, so it is not what a decorator was given.
        return []
    return [value for value in enclosed if isinstance(value, partial) or inspect.isroutine(value)]
