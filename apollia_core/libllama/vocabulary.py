"""A model's tokens, and tokenising in which text can never become a marker."""

from __future__ import annotations

import ctypes
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from apollia_core.errors import ModelLoadError
from apollia_core.libllama.library import api
from apollia_core.libllama.model import Model
from apollia_core.libllama.token_table import find_end_tokens, find_with_attributes, read_pieces

# llama.cpp splits text for most BPE vocabularies with std::regex, which recurses for each character of a
# match: a long enough word, or run of spaces or symbols, overflows the stack and kills the process.
_LONGEST_RUN = 2048
_LONG_RUNS = [
    re.compile(f"(?<!{kind}){kind}{{{_LONGEST_RUN},}}") for kind in (r"[^ \t\r\n.,!?。，、]", r"[\W_]")
]


@dataclass(frozen=True, slots=True)
class Marker:
    """A token that gives a prompt its structure, such as the start of a role or of a call."""

    token: int
    is_control: bool
    strips_left: bool
    strips_right: bool


class Vocabulary:
    """Thread-safe, and valid while its model is open."""

    def __init__(self, model: Model) -> None:
        self._model = model
        if (kind := api.llama_vocab_type(self._pointer)) == api.LLAMA_VOCAB_TYPE_NONE:
            raise ModelLoadError(f"{model.path} has no vocabulary")
        self._is_bpe = kind == api.LLAMA_VOCAB_TYPE_BPE
        self._long_runs = _LONG_RUNS if self._is_bpe else []
        self.size: int = api.llama_vocab_n_tokens(self._pointer)
        self.bos: int = api.llama_vocab_bos(self._pointer)  # negative if there is none
        self.eos: int = api.llama_vocab_eos(self._pointer)
        self.adds_bos: bool = api.llama_vocab_get_add_bos(self._pointer) and self.bos >= 0
        self.markers = self._find_markers()
        self.marker_pattern = re.compile(f"({_any_of(self.markers) or '(?!)'})")
        self.marker_starts = re.compile(f"(?={self.marker_pattern.pattern})(?s:.)")

    @property
    def _pointer(self) -> int:
        if not self._model.vocab_pointer:
            raise ModelLoadError(f"{self._model.path} has been closed")
        return int(self._model.vocab_pointer)

    @cached_property
    def pieces(self) -> list[bytes]:
        """What each token writes when it is generated. Control tokens write their text."""
        return read_pieces(self._pointer, 0, self.size)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        return frozenset(t for t in find_end_tokens(self._pointer, self.size) if not self._is_plain(t))

    @cached_property
    def suppressed(self) -> list[int]:
        """Tokens that the model's makers say must never be sampled."""
        count = ctypes.c_int32()
        tokens = api.llama_vocab_get_suppress_tokens(self._pointer, ctypes.byref(count))
        return [token for token in (tokens[: count.value] if count.value else ()) if 0 <= token < self.size]

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The tokens that the model expects before and after a text, such as BOS."""
        bare, framed = self._call("a"), self._call("a", add_special=True)
        start = framed.index(bare[0])
        return framed[:start], framed[start + len(bare) :]

    def piece(self, token: int) -> bytes:
        return read_pieces(self._pointer, token, token + 1)[0]

    def tokenize(self, text: str, *, continues: bool = False) -> list[int]:
        """Tokenise plain text."""
        # libllama matches user-defined tokens even when told not to, so cut through every marker.
        cuts = [match.end() for match in self.marker_starts.finditer(text)]
        first, *others = _cut(text, cuts)
        tokens = self.tokenize_continuation(first) if continues else self._tokenize(first)
        for part in others:
            tokens += self.tokenize_continuation(part)
        return tokens

    def checked(self, tokens: Sequence[int]) -> Sequence[int]:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.size:
            raise ValueError(f"token ids run from 0 to {self.size - 1}, got {min(tokens)} to {max(tokens)}")
        return tokens

    def detokenize(self, tokens: Sequence[int]) -> str:
        """Undoes `tokenize`, and so leaves out the space that SentencePiece puts first."""
        text = b"".join([self.pieces[token] for token in self.checked(tokens)]).decode(errors="replace")
        return text.removeprefix(" ") if self._line_break else text

    def tokenize_continuation(self, text: str) -> list[int]:
        """Tokenise text that holds no marker, without the space that SentencePiece puts first."""
        if not (lead := self._line_break):
            return self._tokenize(text)
        tokens = self._tokenize("\n" + text)
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else self._tokenize(text)

    @cached_property
    def _line_break(self) -> list[int]:
        """The tokens of a line break, if a space is put before it."""
        tokens = self._tokenize("\n")
        return tokens if b"".join(map(self.piece, tokens)) == b" \n" else []

    def _tokenize(self, text: str) -> list[int]:
        if len(text) <= _LONGEST_RUN:
            return self._call(text)
        runs = [run.span() for pattern in self._long_runs for run in pattern.finditer(text)]
        cuts = {at for start, end in runs for at in range(start + _LONGEST_RUN, end, _LONGEST_RUN)}
        return [token for part in _cut(text, sorted(cuts)) for token in self._call(part)]

    def _call(self, text: str, add_special: bool = False) -> list[int]:
        data = text.encode(errors="replace")
        capacity = len(data) + 8
        while True:
            tokens = (api.llama_token * capacity)()
            count = api.llama_tokenize(self._pointer, data, len(data), tokens, capacity, add_special, False)
            if count >= 0:
                return list(tokens[:count])
            capacity = -count

    def _is_plain(self, token: int) -> bool:
        """llama.cpp takes any `</s>` for an end, though a BPE vocabulary can learn it from HTML."""
        is_named = token in (self.eos, api.llama_vocab_eot(self._pointer))
        return self._is_bpe and not is_named and self.piece(token) == b"</s>"

    def _find_markers(self) -> dict[str, Marker]:
        markers = {}
        pointer = self._pointer
        control = api.LLAMA_TOKEN_ATTR_CONTROL | api.LLAMA_TOKEN_ATTR_UNKNOWN
        special = control | api.LLAMA_TOKEN_ATTR_USER_DEFINED
        for token, attributes in find_with_attributes(pointer, self.size, special).items():
            text = api.llama_vocab_get_text(pointer, token).decode(errors="replace")
            if text == "</s>" and self._is_plain(token):
                continue
            # Vocabularies also define runs of whitespace and whole words, which are ordinary text.
            if len(text) > 1 and (attributes & control or (text.strip().strip("▁") and not text.isalnum())):
                markers[text] = Marker(
                    token,
                    is_control=bool(attributes & control),
                    strips_left=bool(attributes & api.LLAMA_TOKEN_ATTR_LSTRIP),
                    strips_right=bool(attributes & api.LLAMA_TOKEN_ATTR_RSTRIP),
                )
        return markers


def _cut(text: str, places: list[int]) -> list[str]:
    return [text[start:end] for start, end in itertools.pairwise([0, *places, len(text)])]


def _any_of(texts: Iterable[str], depth: int = 0) -> str:
    """A pattern for the longest of `texts`, shaped as a trie: there can be thousands."""
    ordered = sorted(texts, reverse=True)
    if len(ordered) < 2 or depth > 32:
        return "|".join(map(re.escape, ordered))
    return "|".join(
        f"{re.escape(first)}(?:{_any_of([text[1:] for text in group], depth + 1)})"
        for first, group in itertools.groupby(ordered, key=lambda text: text[:1])
    )
