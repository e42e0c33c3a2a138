"""One request inside the engine: its tokens, and the rules by which its reply grows and ends."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field

from apollia_core.engine.drafting import Guesses
from apollia_core.engine.reading import Reader
from apollia_core.engine.sampler import Sampler
from apollia_core.grammar.compiler import Constraint
from apollia_core.libllama.vocabulary import Vocabulary
from apollia_core.streaming import TokenStream
from apollia_core.types import Finished, StopReason, Usage


@dataclass(eq=False, slots=True)
class Job:
    """Only the engine's thread touches a job. Its caller reads the stream, and after that the outcome."""

    tokens: array[int]  # the prompt, then the reply
    length_limit: int
    vocabulary: Vocabulary
    sampler: Sampler
    constraint: Constraint | None
    stream: TokenStream
    reader: Reader | None = None  # watches for stop strings
    forces_tokens: bool = True
    anchors: tuple[int, ...] = ()  # lengths of the prompt that later requests are likely to start with
    prompt_length: int = field(init=False)
    cached_tokens: int | None = None  # set when first admitted
    forced_tokens: int = 0
    stop_reason: StopReason | None = None
    outcome: Finished | None = None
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
        if self.reader:
            self.reader.feed(self.vocabulary.pieces[token])
        if self.reader and self.reader.is_stopped:
            self.stop_reason = "stop_sequence"
        elif self.constraint and self.constraint.finished:
            self.stop_reason = "end_turn"
        elif len(self.tokens) >= self.length_limit:
            self.stop_reason = "max_tokens"

    def flush(self) -> None:
        """Hand the new text to the consumer, in one piece so that it wakes once."""
        pieces, ends = self.vocabulary.pieces, self.vocabulary.end_tokens
        text = b"".join([pieces[token] for token in self.tokens[self._written :] if token not in ends])
        self._written = len(self.tokens)
        self.stream.write_nowait(text)

    def end(self, error: BaseException | None) -> None:
        if self.stop_reason and not self.outcome:
            usage = Usage(self.prompt_length, self.reply_length, self.cached_tokens or 0, cost_usd=0.0)
            self.outcome = Finished(self.stop_reason, usage)
        self.stream.close(error)
