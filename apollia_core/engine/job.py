"""One request inside the engine: its tokens, and the rules by which its reply grows and ends."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from apollia_core.engine.drafting import Guesses
from apollia_core.engine.sampler import Sampler
from apollia_core.streaming import TokenStream
from apollia_core.types import StopReason

if TYPE_CHECKING:
    from apollia_core.grammar.compiler import Constraint
    from apollia_core.libllama.vocabulary import Vocabulary


@dataclass(eq=False, slots=True)
class Job:
    """Only the engine's thread changes a job. Its caller reads the outcome once the stream has ended."""

    tokens: array[int]  # the prompt, then the reply
    length_limit: int
    vocabulary: Vocabulary
    sampler: Sampler
    constraint: Constraint | None
    stream: TokenStream
    forces_tokens: bool = True
    anchors: tuple[int, ...] = ()  # lengths of the prompt that later requests are likely to start with
    prompt_length: int = field(init=False)
    cached_tokens: int | None = None  # set when first admitted
    forced_tokens: int = 0
    stop_reason: StopReason | None = None
    guesses: Guesses = field(default_factory=Guesses)
    _written: int = field(init=False)

    def __post_init__(self) -> None:
        self._written = self.prompt_length = len(self.tokens)

    @property
    def reply_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    def sample(self, logits: int) -> None:
        """Add one token drawn from `logits`, and any that it forces."""
        self.sampler.penalise(logits)
        token = self.sampler.draw(logits)
        # One check is far cheaper than a mask, and a redraw leaves the allowed tokens' odds as they were.
        if self.constraint and not self.constraint.allows(token):
            token = self.sampler.draw(logits, self.constraint.mask())
        self.sampler.record(token)
        self._append(token)
        self.force()

    def force(self) -> None:
        if self.constraint and self.forces_tokens and not self.stop_reason:
            for token in self.constraint.forced():
                self.forced_tokens += 1
                self._append(token)
                if self.stop_reason:
                    break

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.vocabulary.end_tokens:
            self.stop_reason = "end_turn"
            return
        if self.constraint:
            self.constraint.advance(token)
        if self.constraint and self.constraint.finished:
            self.stop_reason = "end_turn"
        elif len(self.tokens) >= self.length_limit:
            self.stop_reason = "max_tokens"

    def flush(self) -> None:
        """Hand the new text to the consumer, in one piece so that it wakes once."""
        pieces, ends = self.vocabulary.pieces, self.vocabulary.end_tokens
        text = b"".join([pieces[token] for token in self.tokens[self._written :] if token not in ends])
        self._written = len(self.tokens)
        if not self.stream.write_nowait(text):
            self.stop_reason = "stop_sequence"
