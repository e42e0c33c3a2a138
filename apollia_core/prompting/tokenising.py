"""Tokenises prompts so that only the template can write a marker.

A guard character is put inside every marker found in the request's strings. The rendered prompt is
cut at the markers that are still whole, and the guards are removed from the text between them.
"""

from __future__ import annotations

import re
import threading
from array import array
from collections import OrderedDict
from typing import Any

from apollia_core.libllama.vocabulary import Vocabulary

_GUARD = "\u2bd1"  # Rare, yet printable: `repr` and `tojson` leave it as it is.
_GUARDS = re.compile(f"{_GUARD}({_GUARD}?)")
_CACHED_CHARACTERS = 1 << 23


class Tokeniser:
    """Thread-safe."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._marker_beginnings = {
            text[:size]
            for text in vocabulary.markers
            if not text[0].isalnum()
            for size in range(1, len(text))
        }
        firsts = "".join({re.escape(text[0]) for text in self._marker_beginnings})
        self._marker_first = re.compile(f"[{firsts}]" if firsts else "(?!)")
        starts = "".join({re.escape(text[0]) for text in vocabulary.markers})
        self._may_need_guard = re.compile(f"[{starts}{_GUARD}]")
        self._longest_marker = max(map(len, vocabulary.markers), default=0)
        self._lock = threading.Lock()
        self._cache: OrderedDict[str, array[int]] = OrderedDict()
        self._cached_characters = 0

    def guarded(self, value: Any, *, keep_markers: bool = False) -> Any:
        if isinstance(value, dict):
            return {self.guarded(key): self.guarded(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.guarded(item) for item in value]
        if not isinstance(value, str) or not self._may_need_guard.search(value):
            return value
        text = value.replace(_GUARD, 2 * _GUARD)
        if keep_markers:
            return text
        text = self._vocabulary.marker_starts.sub(rf"\g<0>{_GUARD}", text)
        # Half a marker at the end could be completed by whatever the template puts next.
        end = len(text.rstrip())
        for first in reversed(
            list(self._marker_first.finditer(text, max(0, end - self._longest_marker), end))
        ):
            if text[first.start() : end] in self._marker_beginnings:
                text = text[: first.end()] + _GUARD + text[first.end() :]
                end += 1
        return text

    @staticmethod
    def unguarded(text: str) -> str:
        return _GUARDS.sub(r"\1", text)

    def tokenize(self, text: str, *, continues: bool = False, bos: bool = True) -> list[int]:
        vocabulary = self._vocabulary
        parts = vocabulary.marker_pattern.split(text)
        markers = [vocabulary.markers[part] for part in parts[1::2]]
        tokens: list[int] = []
        for before, segment, after in zip([None, *markers], parts[::2], [*markers, None], strict=True):
            if before and before.strips_right:
                segment = segment.lstrip()
            if after and after.strips_left:
                segment = segment.rstrip()
            if segment:
                tokens += vocabulary.tokenize_continuation(segment) if continues else self._segment(segment)
            if after:
                tokens.append(after.token)
        if bos and not continues and vocabulary.adds_bos and tokens[:1] != [vocabulary.bos]:
            tokens.insert(0, vocabulary.bos)
        return tokens

    def _segment(self, text: str) -> array[int]:
        """The tokens between two markers. Each step of a loop repeats all but the last few."""
        with self._lock:
            if (tokens := self._cache.get(text)) is not None:
                self._cache.move_to_end(text)
                return tokens
        tokens = array("i", self._vocabulary.tokenize(self.unguarded(text)))
        with self._lock:
            self._cached_characters += 0 if text in self._cache else len(text)
            self._cache[text] = tokens
            while self._cached_characters > _CACHED_CHARACTERS:
                self._cached_characters -= len(self._cache.popitem(last=False)[0])
        return tokens
