"""Repairs a date or time as a whole.

Repaired token by token, `15/03/2025` becomes the year 1503: the `15` is written before anything is refused.
So the model is left to finish such a value, which is then replaced by as much of its ISO form as is certain.
Tokens that could be replaced are held back from the caller.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

from apollia_core.grammar.constraint import Constraint
from apollia_core.libllama.vocabulary import Vocabulary

_LONGEST = 40  # tokens
_PART = re.compile(rb"[0-9T:./ -]+")
_END = re.compile(rb"[\"'<\n\\]")
_SIGNS = (("2000-12-31", "2000-13"), ("23:59:59", "24"))  # What a date, and a time, allow and refuse.
_GAPS = (datetime(2000, 1, 1), datetime(2004, 3, 2, 1))  # They fill in what a text leaves out.


class DateRepair:
    def __init__(self, constraint: Constraint, vocabulary: Vocabulary) -> None:
        self.is_due = False  # The model has finished a value that is to be replaced.
        self._constraint, self._vocabulary = constraint, vocabulary
        self._quote: list[int] = []  # the token that opened the value, if it is quoted
        self._allowed: list[int] = []  # the digits that followed
        self._free: list[int] = []  # the rest, from the first refused token on
        self._is_spent = False

    @property
    def held(self) -> int:
        return len(self._quote) + len(self._allowed) + len(self._free)

    @property
    def is_free(self) -> bool:
        return bool(self._free)

    def follow(self, token: int) -> None:
        """Hear of a token that the grammar took."""
        piece = self._vocabulary.pieces[token]
        if _PART.fullmatch(piece) and (self._allowed or piece[:1].isdigit()) and self.held < _LONGEST:
            self._allowed.append(token)
        else:
            self._quote, self._allowed = [token] if piece.endswith((b'"', b"'")) else [], []
            self._is_spent = False

    def takes(self, token: int) -> bool:
        """Whether a token that the grammar did not take belongs to a date in another form."""
        if not self._free and (self._is_spent or not self._expects_one()):
            return False
        self._free.append(token)
        is_last = token in self._vocabulary.end_tokens or _END.search(self._vocabulary.pieces[token])
        self.is_due = bool(is_last) or self.held >= _LONGEST
        return True

    def replacement(self) -> list[int]:
        """The tokens to put in place of those held. The grammar goes back to before them."""
        quote, allowed, pieces = self._quote, self._allowed, self._vocabulary.pieces
        text = _END.split(b"".join(pieces[token] for token in allowed + self._free))[0].decode(
            errors="replace"
        )
        options = [quote + self._tokens(start) for start in iso_starts(text)]
        if quote and not re.search(r"\d", text):  # Such as "" or "unknown": any date would be invented.
            options.append(self._tokens(pieces[quote[0]][:-1].decode(errors="replace") + "null"))
        self._constraint.take_back(len(quote + allowed))
        self._quote, self._allowed, self._free, self.is_due = [], [], [], False
        fitting = (tokens for tokens in options if self._constraint.allowed_prefix(tokens) == len(tokens))
        return next(fitting, quote + allowed)

    def spend(self) -> None:
        """Leave the rest of this value to the grammar."""
        self._is_spent = True

    def _expects_one(self) -> bool:
        def allows(text: str) -> bool:
            return self._constraint.allowed_prefix(tokens := self._tokens(text)) == len(tokens)

        self._constraint.take_back(len(self._allowed))
        expects = any(allows(right) and not allows(wrong) for right, wrong in _SIGNS)
        for token in self._allowed:
            self._constraint.advance(token)
        return expects

    def _tokens(self, text: str) -> list[int]:
        return self._vocabulary.tokenize_continuation(text)


def iso_starts(text: str) -> Iterator[str]:
    """How `text` surely begins in ISO 8601, longest first. Whether 03/04 is in March is left to the model."""
    from dateutil.parser import parse  # Few replies need it.

    with suppress(ValueError, ArithmeticError):
        readings = [
            parse(text, default=gaps, dayfirst=first, ignoretz=True)
            for gaps in _GAPS
            for first in (False, True)
        ]
        for form in ("%Y-%m-%dT%H:%M:%S", "%Y-%m-%d", "%Y-", "%H:%M:%S"):
            if len(written := {reading.strftime(form) for reading in readings}) == 1:
                yield written.pop()
    if year := re.search(r"(?<!\d)\d{4}(?!\d)", text):
        yield f"{year[0]}-"
