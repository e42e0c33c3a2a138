"""Keeps the KV state of long prompts on disk, so that a new process need not evaluate them again.

A file is a header, the tokens and llama.cpp's state for them. The name starts with a digest of all that
the state depends on, so another model or build never opens it. llama.cpp loads a damaged state without
complaint, hence the checksum.
"""

from __future__ import annotations

import logging
import os
import struct
import tempfile
from array import array
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from apollia_core.engine.matching import common_length
from apollia_core.libllama.context import Context, State

logger = logging.getLogger("apollia_core.engine")

SIZE_LIMIT = 4 << 30  # bytes, over all models
WORTH_SAVING = 256  # tokens that no file holds yet
WORTH_RESTORING = 64  # tokens that memory does not hold

_MAGIC = b"APKV\x01\x00\x00\x00"  # with the format's version
_HEADER = struct.Struct("<8sQQ")  # magic, number of tokens, checksum of all that follows
_SUFFIX, _PARTIAL_SUFFIX = ".apkv", ".apkv-partial"


def _checksum(tokens: array[int], state: State) -> int:
    return xxhash.xxh3_64_intdigest(state.data, seed=xxhash.xxh3_64_intdigest(tokens.tobytes()))


class DiskCache:
    def __init__(self, folder: Path, context: Context) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = folder
        self._context = context
        self._prefix = xxhash.xxh3_128_hexdigest(context.state_identity().encode())
        self._writer = ThreadPoolExecutor(1, "apollia-disk-cache")
        self._reader = ThreadPoolExecutor(1, "apollia-disk-cache")
        self._reading: tuple[Path, Future[State | None]] | None = None  # one state at a time
        self._writes: list[Future[None]] = []
        self._entries: dict[Path, array[int]] = {}
        for path in folder.glob(f"{self._prefix}-*{_SUFFIX}"):
            with suppress(OSError, EOFError, ValueError, struct.error), path.open("rb") as file:
                magic, count, _ = _HEADER.unpack(file.read(_HEADER.size))
                if magic == _MAGIC and count <= context.capacity:
                    self._entries[path] = array("i", file.read(4 * count))

    def find(self, tokens: array[int], cached: int, room: int) -> tuple[Path, array[int], int] | None:
        """A file worth loading, its tokens, and how many of them `tokens` starts with."""
        length, path = self._best(tokens)
        stored = self._entries.get(path) if path else None
        is_worth_it = stored and length >= cached + WORTH_RESTORING and len(stored) <= room
        return (path, stored, length) if path and stored and is_worth_it else None

    def read(self, path: Path, stored: array[int], seconds: float) -> State | None:
        """None for a file that is damaged or gone. Raises TimeoutError until it has been read."""
        if not self._reading or (self._reading[0] != path and self._reading[1].done()):
            try:
                self._reading = path, self._reader.submit(self._read, path, stored)
            except RuntimeError:  # The interpreter is exiting.
                return None
        state = self._reading[1].result(seconds)
        if self._reading[0] != path:
            raise TimeoutError
        self._reading = None
        if state is None:
            self._entries.pop(path, None)
        return state

    def save(self, tokens: array[int], sequence: int) -> None:
        """Store the sequence, which holds exactly `tokens`, if enough of it is new."""
        self._writes = [write for write in self._writes if not write.done()]
        if (covering := self._best(tokens)[1]) and not (self._writes or covering.exists()):
            self._entries.pop(covering, None)  # Another process has evicted it.
        # Asking for a share of new tokens keeps a growing conversation's writes linear in its length.
        is_new = len(tokens) - self._best(tokens)[0] >= max(WORTH_SAVING, len(tokens) // 4)
        if is_new and len(self._writes) < 2 and self._context.state_size(sequence) < SIZE_LIMIT:
            name = f"{self._prefix}-{xxhash.xxh3_64_hexdigest(tokens.tobytes())}{_SUFFIX}"
            self._entries[self._folder / name] = tokens
            state = self._context.save_state(sequence)
            with suppress(RuntimeError):  # The interpreter is exiting.
                self._writes.append(self._writer.submit(self._write, self._folder / name, tokens, state))

    def close(self) -> None:
        self._reader.shutdown()
        self._writer.shutdown()

    def _best(self, tokens: array[int]) -> tuple[int, Path | None]:
        matches = [
            (length, path)
            for path, stored in list(self._entries.items())
            if (length := common_length(stored, tokens)) == len(stored) or self._context.can_rewind
        ]
        length, best = max(matches, default=(0, None))
        # Two images can begin with the same ids by chance. One image never parts from itself.
        if best and length < min(len(tokens), len(self._entries.get(best, ()))):
            while length and tokens[length] < 0 and tokens[length - 1] < 0:
                length -= 1
        return length, best

    def _read(self, path: Path, tokens: array[int]) -> State | None:
        with suppress(OSError, ValueError, struct.error), path.open("rb") as file:
            checksum = _HEADER.unpack(file.read(_HEADER.size))[2]
            state = np.fromfile(file, np.uint8, offset=4 * len(tokens))
            if _checksum(tokens, state) == checksum:
                os.utime(path)
                return state
            path.unlink()
        return None

    def _write(self, path: Path, tokens: array[int], state: State) -> None:
        try:
            self._evict(_HEADER.size + 4 * len(tokens) + state.size)
            # Readable by its owner alone, and gone unless it is complete.
            with tempfile.NamedTemporaryFile(dir=self._folder, suffix=_PARTIAL_SUFFIX) as file:
                file.write(_HEADER.pack(_MAGIC, len(tokens), _checksum(tokens, state)) + tokens.tobytes())
                file.write(state.data)
                file.flush()
                path.unlink(missing_ok=True)
                os.link(file.name, path)
        except OSError as error:
            self._entries.pop(path, None)
            logger.warning("cannot write to the prefix cache in %s: %s", self._folder, error)

    def _evict(self, incoming: int) -> None:
        """Delete the least recently used files, and with them what a killed process left half written."""
        files = []
        for path in self._folder.glob(f"*{_SUFFIX}*"):
            with suppress(FileNotFoundError):
                files.append((path.stat(), path))
        total = incoming
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            total += status.st_size
            if total > SIZE_LIMIT:
                self._entries.pop(path, None)
                path.unlink(missing_ok=True)
