"""Image blocks, and what each provider can take of them."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Collection, Sequence
from itertools import zip_longest
from typing import Any

from apollia_core.errors import BackendError, UnsupportedContent
from apollia_core.types import Message

# The formats that at least one backend takes, by their first bytes.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/heic": rb"....ftyphei[cx]",
    "image/heif": rb"....ftypm[is]f1",
}
NOT_SHOWN = "[image content, not shown]"
MAX_IMAGE_BYTES = 50 * 2**20
_DOWNLOAD_TIMEOUT_SECS = 30


def inline_image(data: bytes, origin: str) -> dict[str, Any]:
    media_type = next((t for t, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)
    if media_type is None:
        raise ValueError(f"{origin} is not a PNG, JPEG, GIF, WebP or HEIF image")
    if len(data) > MAX_IMAGE_BYTES:
        raise ValueError(f"{origin} is larger than {MAX_IMAGE_BYTES // 2**20} MiB, which no backend takes")
    source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


async def with_usable_images(
    messages: Sequence[Message], media_types: Collection[str], takes_url: Callable[[str], bool]
) -> list[Message]:
    """Download the images that the provider cannot fetch, and refuse the formats that it cannot read."""

    async def usable(block: dict[str, Any]) -> dict[str, Any]:
        if url := block.get("source", {}).get("url"):
            if takes_url(url):
                return block
            block = await _download(url)
        if block["type"] == "image" and (media_type := block["source"]["media_type"]) not in media_types:
            raise UnsupportedContent(f"it takes {', '.join(media_types)}, but not {media_type}")
        return block

    result = list(messages)
    for index, message in enumerate(messages):
        if not isinstance(message["content"], str):
            result[index] = {**message, "content": [await usable(block) for block in message["content"]]}
    return result


async def _download(url: str) -> dict[str, Any]:
    import httpx2

    origin = url.partition("?")[0]  # The query of a signed URL is a secret.
    if url.startswith("gs:"):
        raise UnsupportedContent(f"only Vertex reads {origin}, and only by a name such as *.png")
    data = bytearray()
    try:
        async with (
            httpx2.AsyncClient(timeout=_DOWNLOAD_TIMEOUT_SECS, follow_redirects=True) as client,
            client.stream("GET", url) as response,
        ):
            if not response.is_success:
                raise BackendError(f"the image {origin} could not be fetched: HTTP {response.status_code}")
            async for chunk in response.aiter_bytes():
                data += chunk
                if len(data) > MAX_IMAGE_BYTES:
                    break
    except httpx2.RequestError as error:
        raise BackendError(f"the image {origin} could not be fetched: {error!r}", retryable=True) from None
    try:
        return inline_image(bytes(data), origin)
    except ValueError as error:
        raise UnsupportedContent(str(error)) from None


def with_images_after_results(messages: Sequence[Message]) -> list[Message]:
    """For an API whose tool results hold only text: their images follow them in a message of the user's."""
    moved: list[Message] = []
    images: list[dict[str, Any]] = []
    for message, following in zip_longest(messages, messages[1:]):
        if message["role"] == "tool" and not isinstance(blocks := message["content"], str):
            images.append({"type": "text", "text": f"The images that {message['name']} returned:"})
            images += [block for block in blocks if block["type"] == "image"]
            message = message | {"content": text_of(blocks, "[image, shown below]")}
        moved.append(message)
        if images and not (following and following["role"] == "tool"):
            moved.append({"role": "user", "content": images})
            images = []
    return moved


def text_of(blocks: Sequence[dict[str, Any]], for_image: str = NOT_SHOWN) -> str:
    return "\n".join(block.get("text", for_image) for block in blocks)
