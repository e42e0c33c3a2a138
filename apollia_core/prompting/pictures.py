"""Images as part of a prompt.

Each row of an image's embeddings gets a negative token id, drawn from a digest of the file. So the KV caches
know an image by its content, as they know text, and need to know nothing else about it.
"""

from __future__ import annotations

import base64
import hashlib
import re
import secrets
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from apollia_core.errors import UnsupportedContent
from apollia_core.libllama.projector import Pixels, Projector
from apollia_core.prompting import pixels
from apollia_core.types import Message

_KEPT_BYTES = 256 << 20  # of recent images' files or embeddings
_KNOWN_IMAGES = 1 << 14  # far more than a KV cache holds
_SECRET = secrets.token_hex(16)  # so that no text can pass for an image
PLACEHOLDER = re.compile(f"Image{_SECRET}n(\\d+)x")


@dataclass(eq=False)
class Picture:
    """Equal images are one object, for as long as any request holds it."""

    encoded_file: str  # in base64, until there are `rows`
    tokens: array[int] = field(default_factory=lambda: array("i"))
    rows: NDArray[np.float32] | None = None  # one for each token
    laying_out: threading.Lock = field(default_factory=threading.Lock)

    def pixels(self) -> Pixels:
        return pixels.decode(base64.b64decode(self.encoded_file))


class Segment(NamedTuple):
    start: int  # in the prompt
    picture: Picture

    @property
    def end(self) -> int:
        return self.start + len(self.picture.tokens)


class Pictures:
    """Thread-safe. `projector` loads it if need be, and `identity` is that of its file."""

    def __init__(self, projector: Callable[[], Projector], identity: str) -> None:
        self._projector, self._identity = projector, identity.encode()
        self._lock = threading.Lock()
        self._alive: WeakValueDictionary[bytes, Picture] = WeakValueDictionary()
        self._recent: OrderedDict[bytes, Picture] = OrderedDict()
        self._first_ids: OrderedDict[int, bytes] = OrderedDict()

    def get(self, encoded_file: str) -> Picture:
        """Raises ValueError for a file that cannot be shown."""
        digest = hashlib.sha256(self._identity + encoded_file.encode()).digest()
        with self._lock:
            picture = self._alive.setdefault(digest, Picture(encoded_file))
        with picture.laying_out:
            if not picture.tokens:
                projector, (width, height, _) = self._projector(), picture.pixels()
                layout = np.array(projector.layout(width, height), np.int32)
                picture.tokens = array(
                    "i", np.where(layout < 0, self._ids(digest, len(layout)), layout).tobytes()
                )
                with self._lock:
                    self._claim(digest, picture)
        self._remember(digest, picture)
        return picture

    @staticmethod
    def _ids(digest: bytes, count: int) -> NDArray[np.int32]:
        bits: NDArray[np.int32] = np.frombuffer(hashlib.shake_128(digest).digest(4 * count), "<i4")
        return bits | np.int32(-(2**31))

    def _claim(self, digest: bytes, picture: Picture) -> None:
        """Two images whose first ids were equal by chance would share that row."""
        at = next(at for at, token in enumerate(picture.tokens) if token < 0)
        while self._first_ids.setdefault(picture.tokens[at], digest) != digest:
            picture.tokens[at] = -1 - secrets.randbits(31)
        if len(self._first_ids) > _KNOWN_IMAGES:
            self._first_ids.popitem(last=False)

    def _remember(self, digest: bytes, picture: Picture) -> None:
        with self._lock:
            self._recent[digest] = picture
            self._recent.move_to_end(digest)
            size = sum(map(self._size, self._recent.values()))
            while size > _KEPT_BYTES or len(self._recent) > 256:
                size -= self._size(self._recent.popitem(last=False)[1])

    def _size(self, picture: Picture) -> int:
        return max(len(picture.encoded_file), len(picture.tokens) * 4 * self._projector().width)


def with_placeholders(messages: Sequence[Message]) -> tuple[list[Message], list[str]]:
    """Messages that hold only text, and the file of each image that a placeholder in them stands for."""
    files: list[str] = []

    def written(block: dict[str, Any]) -> str:
        if block["type"] == "text":
            return str(block["text"])
        if "data" not in block["source"]:
            raise UnsupportedContent("a local model fetches no URL: use image_from_path or image_from_bytes")
        files.append(block["source"]["data"])
        return f"Image{_SECRET}n{len(files) - 1}x"

    def as_text(blocks: list[dict[str, Any]]) -> str:
        gaps = ["", *("\n\n" * (a["type"] == b["type"] == "text") for a, b in pairwise(blocks))]
        return "".join(gap + written(block) for gap, block in zip(gaps, blocks, strict=True))

    plain = [m if isinstance(m["content"], str) else m | {"content": as_text(m["content"])} for m in messages]
    return plain, files
