"""Long tool results go to private files, and the model reads what it needs of them."""

from __future__ import annotations

import hashlib
import mmap
import re
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from apollia_core.harness.tools.tool import ToolError

# Sizes are in UTF-8 bytes, which follow tokens more closely than characters do.
SMALLEST_LIMIT = 1200  # What an excerpt takes, so that it is not offloaded in turn.
RESULT_LIMIT = ContextVar("result_limit", default=SMALLEST_LIMIT)  # for the running call; a page fills it
_HEAD_LINES, _TAIL_LINES = 8, 4
_EXCERPT_BYTES = 600
_PAGE_MARGIN = 200  # for a line's number and the closing note
_LONGEST_MATCH = 500
_MATCH_BYTES = 160
_BLOCK = 1 << 16


class Offload:
    """The files of one context, in a folder that only this user can open. Its methods block."""

    def __init__(self) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._files: dict[str, Path] = {}  # by the path that the model was told, perhaps by another context
        self._paths: dict[bytes, Path] = {}  # by digest: the same result reads the same, and is stored once
        self._lock = threading.Lock()
        self._closed = False

    def __len__(self) -> int:
        return len(self._paths)

    def save(self, text: str) -> tuple[str, str]:
        """Store `text`. Returns its path, and what stands for it in the context."""
        data = text.encode()
        path = self._store(data)
        self._files[str(path)] = path
        lines = data.count(b"\n") + (not data.endswith(b"\n"))
        note = f"[Excerpt. All {lines} lines ({len(data)} bytes) are in {path}; use read_output.]"
        return str(path), f"{_excerpt(data, lines)}\n{note}"

    def missing(self, outputs: Mapping[str, str]) -> dict[str, str]:
        return {path: text for path, text in outputs.items() if path not in self._files}

    def restore(self, outputs: Mapping[str, str]) -> None:
        """Take over the results of another context, under the paths that they had there."""
        for path, text in outputs.items():
            self._files[path] = self._store(text.encode(errors="replace"))

    def _store(self, data: bytes) -> Path:
        digest = hashlib.sha256(data).digest()
        with self._lock:
            if self._closed:
                raise OSError("the context is closed")
            if (path := self._paths.get(digest)) is None:
                self._folder = self._folder or tempfile.TemporaryDirectory(prefix="apollia-")
                path = Path(self._folder.name, f"{len(self._paths) + 1}.txt")
                path.touch(mode=0o600)
                path.write_bytes(data)
                self._paths[digest] = path
        return path

    def read(self, path: str, search: str = "", line: int = 1, offset: int = 0) -> str:
        # The model's text only chooses among our files; it is never opened as a path.
        known = list(self._files)
        if (name := next((p for p in reversed(known) if path in (p, Path(p).name)), None)) is None:
            latest = ", ".join(known[-3:]) or "none"
            raise ToolError(f"{path!r} is not a saved tool result; the latest are: {latest}")
        if line < 1 or offset < 0:
            raise ToolError("line starts at 1 and offset at 0")
        size = RESULT_LIMIT.get() - _PAGE_MARGIN
        with (
            self._files[name].open("rb") as opened,
            mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            start = _line_start(data, line)
            if start + offset >= _line_end(data, start) + 1:
                raise ToolError(f"line {line} has only {_line_end(data, start) - start} bytes")
            if search:
                return _page(_matches(data, search, line, start, start + offset), size) or "no match"
            return _page(_lines(data, line, start, start + offset, size), size)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._paths.clear()
            self._files.clear()
            if self._folder:
                self._folder.cleanup()


def read_output(ctx: Any, path: str, search: str = "", line: int = 1, offset: int = 0) -> str:
    """Read a saved tool result from a line (and a byte offset in it), or search it for a text."""
    return Offload.read(ctx.offload, path, search, line, offset)


def _excerpt(data: bytes, lines: int) -> str:
    """The start and the end: a log's verdict and a trace's message come last."""
    if lines <= _HEAD_LINES + _TAIL_LINES:
        head, tail = data.removesuffix(b"\n").split(b"\n"), []
    else:
        head = data.split(b"\n", _HEAD_LINES)[:-1]
        tail = [b"...", *data.removesuffix(b"\n").rsplit(b"\n", _TAIL_LINES)[1:]]
    shown = head + tail
    # Short lines leave their share to the long ones.
    width, spare = 0, _EXCERPT_BYTES
    for index, length in enumerate(sorted(map(len, shown))):
        width = spare // (len(shown) - index)
        if length > width:
            break
        spare -= length
    return "\n".join(_shorten(line, width) for line in shown)


def _shorten(line: bytes, width: int) -> str:
    if len(line) > width:
        line = line[: width * 2 // 3] + b"..." + line[-(width // 3) :]
    return line.decode(errors="ignore").removesuffix("\r")


# What a page is made of: the line, the offset in it, and the text found there.
_Row = tuple[int, int, str]


def _page(rows: Iterator[_Row], limit: int) -> str:
    shown: list[str] = []
    size = 0
    for line, offset, text in rows:
        row = f"{line}{f'+{offset}' if offset else ''}: {text}"
        size += len(row.encode()) + 1
        if shown and size > limit:
            shown.append(f"[More from line={line}{f', offset={offset}' if offset else ''}.]")
            break
        shown.append(row)
    return "\n".join(shown)


def _lines(data: mmap.mmap, line: int, start: int, position: int, limit: int) -> Iterator[_Row]:
    while position < len(data):
        position = _character_start(data, position)
        end = data.find(b"\n", position, position + limit) + 1 or _character_start(data, position + limit)
        text, newline, _ = data[position:end].partition(b"\n")
        yield line, position - start, text.decode().removesuffix("\r")
        position += len(text) + len(newline)
        if newline:
            line, start = line + 1, position


def _matches(data: mmap.mmap, search: str, line: int, start: int, position: int) -> Iterator[_Row]:
    """Literal text, in any letter case. A model's own pattern could take exponential time."""
    cases = (dict.fromkeys([c, c.lower(), c.upper()]) for c in search)
    pattern = re.compile(b"".join(b"(?:%s)" % b"|".join(re.escape(c.encode()) for c in cs) for cs in cases))
    counted = position
    while found := pattern.search(data, position):
        first, last = found.span()
        del found  # It holds the mapping open.
        if newlines := _count_newlines(data, counted, first):
            line, start = line + newlines, data.rfind(b"\n", counted, first) + 1
        counted = first
        left = _character_start(data, max(start, position, first - _MATCH_BYTES // 2))
        right = _character_start(data, min(last, left + _LONGEST_MATCH) + _MATCH_BYTES)
        text = data[left:right].partition(b"\n")[0]
        yield line, left - start, text.decode().removesuffix("\r")
        position = max(last, left + len(text))


def _line_start(data: mmap.mmap, line: int) -> int:
    position, to_skip = 0, line - 1
    while to_skip and position < len(data):
        block = data[position : position + _BLOCK]
        if (newlines := block.count(b"\n")) < to_skip:
            position, to_skip = position + len(block), to_skip - newlines
        else:
            position, to_skip = position + len(block) - len(block.split(b"\n", to_skip)[-1]), 0
    if position >= len(data):
        raise ToolError(f"the file ends before line {line}")
    return position


def _line_end(data: mmap.mmap, start: int) -> int:
    end = data.find(b"\n", start)
    return len(data) if end < 0 else end


def _count_newlines(data: mmap.mmap, start: int, end: int) -> int:
    return sum(data[at : min(at + _BLOCK, end)].count(b"\n") for at in range(start, end, _BLOCK))


def _character_start(data: mmap.mmap, position: int) -> int:
    while position < len(data) and data[position] & 0xC0 == 0x80:
        position -= 1
    return position
