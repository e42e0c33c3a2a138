"""Withdraws a call that the model was neither sure to make nor sure how to write.

Asked for something that no tool does, a small model hesitates, calls one anyway and invents its arguments.
Neither sign is enough: it also hesitates over a terse request, and is unsure of the words of any free text.
"""

from __future__ import annotations

import ctypes
import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from apollia_core.libllama.vocabulary import Vocabulary

_FLOATS = ctypes.POINTER(ctypes.c_float)
_EVEN_ODDS = math.log(0.5)


class Doubt:
    """Follows one reply, if that starts with `opening`, a JSON list of calls.

    Conviction is the sum of two leads in logits: of opening the list over any other start, and of a first
    call over closing the list empty.
    """

    def __init__(self, vocabulary: Vocabulary, opening: str, enough_conviction: float) -> None:
        self._pieces = vocabulary.pieces
        self._opening = opening.encode()
        self._open, self._call, self._close = (vocabulary.tokenize(text)[0] for text in (opening, '{"', "]"))
        self._lacking_conviction = enough_conviction
        self._log_likelihood = 0.0
        self._written = b""  # as much of the reply as it takes to tell where the list starts

    @property
    def is_held(self) -> bool:
        """Whether the reply is calls that may yet be withdrawn."""
        return self._lacking_conviction > 0 and self._written.startswith(self._opening)

    @property
    def is_withdrawn(self) -> bool:
        return self.is_held and self._log_likelihood < _EVEN_ODDS

    def follow(self, token: int) -> None:
        if len(self._written) <= len(self._opening):
            self._written += self._pieces[token]

    def weigh(self, logits: int) -> None:
        """Read the scores for the next token. The best one counts, so temperature changes nothing."""
        if not self._written:
            scores = self._scores(logits)
            self._lacking_conviction -= scores[self._open] - np.delete(scores, self._open).max()
        elif self._written == self._opening:
            scores = self._scores(logits)
            self._lacking_conviction -= scores[self._call] - scores[self._close]
        elif self.is_held:
            scores = self._scores(logits)
            self._log_likelihood -= math.log(np.exp(scores - scores.max()).sum())

    def _scores(self, logits: int) -> NDArray[np.float32]:
        return np.ctypeslib.as_array(ctypes.cast(logits, _FLOATS), (len(self._pieces),))
