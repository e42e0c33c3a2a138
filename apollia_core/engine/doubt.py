"""Notes how sure the model is of a reply that starts with a JSON list of calls, for review.py to judge."""

from __future__ import annotations

import codecs
import ctypes
import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from apollia_core.engine.review import Review
    from apollia_core.libllama.vocabulary import Vocabulary

_FLOATS = ctypes.POINTER(ctypes.c_float)


class Doubt:
    """Follows one reply.

    Conviction is the sum of two leads in logits: of opening the list over any other start, and of a first
    call over closing the list empty. A token's doubt is minus the log of the best token's probability, so
    temperature changes nothing.
    """

    def __init__(self, vocabulary: Vocabulary, review: Review) -> None:
        self._pieces = vocabulary.pieces
        self._review = review
        self._opening = review.opening
        starts = (self._opening, '{"', "]")
        self._open, self._call, self._close = (vocabulary.tokenize(text)[0] for text in starts)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._text = ""
        self._judged_length = 0
        self._conviction = 0.0
        self._doubts: dict[int, float] = {}  # by a token's place in the text

    @property
    def is_held(self) -> bool:
        """Whether the reply is calls, or may yet be."""
        start = self._opening + "{"
        return start.startswith(self._text[: len(start)])

    def follow(self, token: int) -> None:
        if self.is_held:
            self._text += self._decoder.decode(self._pieces[token])

    def weigh(self, logits: int) -> None:
        """Read the scores for the next token."""
        if not self._text:
            scores = self._scores(logits)
            self._conviction += scores[self._open] - np.delete(scores, self._open).max()
        elif self._text == self._opening:
            scores = self._scores(logits)
            self._conviction += scores[self._call] - scores[self._close]
        elif self.is_held:
            scores = self._scores(logits)
            self._doubts[len(self._text)] = math.log(np.exp(scores - scores.max()).sum())

    def withdraws(self, *, is_complete: bool) -> bool:
        """A guess may never end, so an incomplete reply is judged too, each time its length doubles."""
        if not is_complete and len(self._text) < 2 * self._judged_length:
            return False
        self._judged_length = len(self._text)
        return self._review.withdraws(self._text, self._conviction, self._doubts)

    def reviewed(self) -> str:
        return self._review.without_guesses(self._text, self._doubts)

    def _scores(self, logits: int) -> NDArray[np.float32]:
        return np.ctypeslib.as_array(ctypes.cast(logits, _FLOATS), (len(self._pieces),))
