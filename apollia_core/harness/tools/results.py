"""A tool's result as the text that the model reads: all of it, or an error."""

from __future__ import annotations

import ast
import re
import sqlite3
from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from apollia_core.backends.images import NOT_SHOWN
from apollia_core.harness.tools.tool import Output, ToolCrashed

_ADDRESS_OR_CUT = re.compile(r"\bat 0x[0-9a-fA-F]+|\.\.\.|…")


def with_images_apart(result: object) -> tuple[object, Sequence[dict[str, Any]]]:
    """A function returns an image as a block, alone or in a list with text."""
    if isinstance(result, Output):
        return result, result.images
    items: Sequence[Any] = result if isinstance(result, list | tuple) else [result]
    if not (images := list(filter(_is_image, items))):
        return result, ()
    return "\n".join(NOT_SHOWN if _is_image(item) else as_text(_unwrapped(item)) for item in items), images


def _is_image(item: Any) -> bool:
    """Inline only. Data that merely has this shape must not make anything fetch a URL."""
    match item:
        case {"type": "image", "source": {"type": "base64", "media_type": str(), "data": str()}}:
            return True
    return False


def _unwrapped(item: Any) -> Any:
    return item["text"] if isinstance(item, dict) and item.keys() == {"type", "text"} else item


def as_text(result: object) -> str:
    """Text as it is, and anything else as JSON. Raises `ToolCrashed` for a value that has no such form."""
    if isinstance(result, Output):
        result = result.text
    if isinstance(result, bytes | bytearray):
        return result.decode(errors="backslashreplace")
    if isinstance(result, str):
        return encodable(result)
    import pydantic_core

    try:
        return pydantic_core.to_json(result, fallback=_plain).decode()
    except Exception as error:
        with suppress(Exception):  # JSON has no bytes and no lone surrogates, but a literal does.
            if ast.literal_eval(literal := repr(result)) == result:
                return literal
        reason = f"the tool ran, but its result ({type(result).__name__}) cannot be shown: {error}"
        raise ToolCrashed(reason) from None


def encodable(text: str) -> str:
    """`text` with no lone surrogate, such as `os.listdir` gives for a name that is not UTF-8."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _plain(value: Any) -> Any:
    if isinstance(value, sqlite3.Row):
        pairs = list(zip(value.keys(), value, strict=True))
        return dict(pairs) if len(dict(pairs)) == len(pairs) else pairs  # A join may repeat a name.
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if hasattr(value, "to_csv"):  # pandas, whose `tolist` drops the labels
        return value.to_csv()
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Sequence | Set | ValuesView | Iterator):
        return list(value)
    text = str(value)
    kind: Any = type(value)
    # A class's own __str__ is its author's choice of text. A repr must be seen to hold every attribute.
    attributes = getattr(value, "__dict__", {}).values()
    whole = kind.__str__ is not object.__str__ or (attributes and all(repr(a) in text for a in attributes))
    if not whole or _ADDRESS_OR_CUT.search(text):
        raise TypeError(f"a {kind.__name__} has no JSON form; a dict, a dataclass or a pydantic model has")
    return text
