"""Blocks for messages that hold more than text."""

from __future__ import annotations

import base64
import re
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

# The formats that at least one backend takes, by their first bytes.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/heic": rb"....ftyphei[cx]",
    "image/heif": rb"....ftypm[is]f1",
}
MAX_IMAGE_BYTES = 50 * 2**20


def text(content: str) -> dict[str, Any]:
    """A block of text."""
    if not isinstance(content, str):
        raise ValueError(f"text must be a str, not {type(content).__name__}")
    return {"type": "text", "text": content}


def image_from_path(path: str | PathLike[str]) -> dict[str, Any]:
    """An image read from a file. Its type comes from its content, not its name."""
    with Path(path).expanduser().open("rb") as file:
        return _inline_image(file.read(MAX_IMAGE_BYTES + 1), str(path))


def image_from_bytes(data: bytes, mime: str | None = None) -> dict[str, Any]:
    """An image held in memory. Where `mime` names another image type, the content wins."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise ValueError(f"an image must be bytes, not {type(data).__name__}")
    if mime is not None and not mime.lower().startswith("image/"):
        raise ValueError(f"mime must start with 'image/', got {mime!r}")
    return _inline_image(data, "the data")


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
    return _inline_image(decoded, "the data")


def _inline_image(data: bytes, origin: str) -> dict[str, Any]:
    media_type = next((t for t, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)
    if media_type is None:
        raise ValueError(f"{origin} is not a PNG, JPEG, GIF, WebP or HEIF image")
    if len(data) > MAX_IMAGE_BYTES:
        raise ValueError(f"{origin} is larger than {MAX_IMAGE_BYTES // 2**20} MiB, which no backend takes")
    source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}
