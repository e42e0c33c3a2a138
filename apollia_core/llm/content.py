"""Blocks for messages that hold more than text."""

from __future__ import annotations

import base64
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from apollia_core.backends.images import MAX_IMAGE_BYTES, inline_image


def text(content: str) -> dict[str, Any]:
    """A block of text."""
    if not isinstance(content, str):
        raise ValueError(f"text must be a str, not {type(content).__name__}")
    return {"type": "text", "text": content}


def image_from_path(path: str | PathLike[str]) -> dict[str, Any]:
    """An image read from a file. Its type comes from its content, not its name."""
    with Path(path).expanduser().open("rb") as file:
        return inline_image(file.read(MAX_IMAGE_BYTES + 1), str(path))


def image_from_bytes(data: bytes, mime: str | None = None) -> dict[str, Any]:
    """An image held in memory. Where `mime` names another image type, the content wins."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise ValueError(f"an image must be bytes, not {type(data).__name__}")
    if mime is not None and not mime.lower().startswith("image/"):
        raise ValueError(f"mime must start with 'image/', got {mime!r}")
    return inline_image(data, "the data")


def image_from_url(url: str) -> dict[str, Any]:
    """An image that the provider fetches, or one held in a `data:` URL."""
    if not isinstance(url, str):
        raise ValueError(f"an image URL must be a str, not {type(url).__name__}")
    if url[:5].lower() == "data:":
        return image_from_base64(url.partition(",")[2])
    if urlsplit(url).scheme not in ("http", "https", "gs"):
        raise ValueError(
            f"an image URL starts with http:, https:, gs: or data:, got {url[:80]!r}; "
            "use image_from_path for a file"
        )
    return {"type": "image", "source": {"type": "url", "url": url}}


def image_from_base64(data: str) -> dict[str, Any]:
    try:
        decoded = base64.b64decode(data)
    except (ValueError, TypeError) as error:
        raise ValueError(f"the image is not valid base64: {error}") from None
    return inline_image(decoded, "the data")
