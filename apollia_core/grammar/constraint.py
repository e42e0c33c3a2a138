"""One reply's place in its grammar."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from apollia_core.errors import BackendError
from apollia_core.libllama.vocabulary import Vocabulary

_WORD = re.compile(rb" ?(?:[A-Za-z]+|[^A-Za-z0-9\s]+)")  # as tokenisers cut text before they merge bytes


class Constraint:
    """It belongs to one thread. Each of `usual`, narrowest first, follows the reply for as long as it can.

    `closing` is the markup that ends the reply, if nothing can follow a call.
    """

    def __init__(
        self,
        matcher: LLMatcher,
        usual: list[LLMatcher],
        vocabulary: Vocabulary,
        visible: NDArray[np.uint8],
        closing: bytes,
    ) -> None:
        self._closing = closing
        self._matcher, self._usual, self._visible = matcher, usual, visible
        self._follows_space = True
        self._end_tokens = vocabulary.end_tokens
        self._pieces = vocabulary.pieces
        self._markers = vocabulary.markers

    @property
    def finished(self) -> bool:
        """Whether nothing but an end token can follow."""
        return self._matcher.is_stopped()

    def allows(self, token: int) -> bool:
        if token in self._end_tokens:
            return self._matcher.is_accepting()
        return self._matcher.validate_tokens([token]) == 1

    def allowed_prefix(self, tokens: Sequence[int]) -> int:
        """How many of `tokens` can follow in a row. An end token stops the count."""
        count = next((at for at, token in enumerate(tokens) if token in self._end_tokens), len(tokens))
        return self._matcher.validate_tokens(list(tokens[:count]))

    def open_prefix(self, tokens: list[int]) -> int:
        """The same, less those at the end that leave no choice after them: their logits would go unread."""
        count = self.allowed_prefix(tokens)
        text = b"".join(self._pieces[token] for token in tokens[:count]).rstrip()
        if self._closing and text.endswith(self._closing):
            text = text.removesuffix(self._closing).rstrip()
            while count and sum(len(self._pieces[token]) for token in tokens[:count]) >= len(text):
                count -= 1
        return count

    def repairs(self) -> bytes:
        """The tokens that can replace a refused one, as one bit each, lowest first.

        More whitespace would only put the choice off, so it is offered only if nothing else is.
        """
        mask = self._matcher.compute_bitmask()
        self._raise_if_failed()
        visible = np.frombuffer(mask, np.uint8, len(self._visible)) & self._visible
        return visible.tobytes() if self._follows_space and visible.any() else mask

    def forced(self) -> list[int]:
        """The tokens that must come next. They are not consumed."""
        if self._usual and self._closing:
            rest = self._usual[0].compute_ff_bytes()
            if rest.strip() == self._closing:  # Its layout can change nothing that the caller gets.
                return self._usual[0].compute_ff_tokens()
        return self._next(self._matcher)

    def likely(self, after: list[int]) -> list[int]:
        """The tokens that usually come next, once those in `after` have."""
        for usual in self._usual:
            if usual.validate_tokens(after) == len(after):
                usual.consume_tokens(after)
                tokens = self._next(usual)
                usual.rollback(len(after))
                return tokens
        return []

    def advance(self, token: int) -> None:
        if token in self._end_tokens and self._matcher.is_accepting():
            return
        self._follows_space = self._pieces[token].isspace()
        if not self._matcher.consume_token(token):
            self._raise_if_failed()
        self._usual = [usual for usual in self._usual if usual.try_consume_tokens([token])]

    def take_back(self, count: int) -> None:
        for matcher in (self._matcher, *self._usual):
            matcher.rollback(count)

    def _next(self, matcher: LLMatcher) -> list[int]:
        tokens = matcher.compute_ff_tokens()
        if tokens:
            # llguidance holds back a last token that could grow. The rest of its word may then be cut
            # differently too: forcing the `"` of `"}}` would rule out `"}` `},`, and with it a second call.
            held = matcher.compute_ff_bytes()[sum(len(self._pieces[token]) for token in tokens) :]
            if held.decode(errors="replace") in self._markers:  # Nothing merges with a marker.
                return tokens
            while held and tokens and _WORD.fullmatch(held := self._pieces[tokens[-1]] + held):
                tokens.pop()
        return tokens

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            raise BackendError(f"the grammar failed: {self._matcher.get_error()[:500]}")
