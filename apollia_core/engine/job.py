"""One request inside the engine: its tokens, and the rules by which its reply grows and ends."""

from __future__ import annotations

from array import array
from collections import deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from apollia_core.engine.drafting import Guesses
from apollia_core.engine.logprobs import Logprobs
from apollia_core.engine.reading import Reader
from apollia_core.engine.sampler import Sampler
from apollia_core.engine.thinking import ThinkingBudget
from apollia_core.grammar.constraint import Constraint
from apollia_core.grammar.dates import DateRepair
from apollia_core.libllama.vocabulary import Vocabulary
from apollia_core.prompting.pictures import Picture, Segment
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
    thinking: ThinkingBudget | None = None
    forces_tokens: bool = True
    anchors: tuple[int, ...] = ()  # lengths of the prompt that later requests are likely to start with
    logprobs: Logprobs | None = None
    segments: tuple[Segment, ...] = ()
    # Forced tokens that wait for their log probabilities. They are evaluated as a draft that cannot fail.
    due: deque[int] = field(default_factory=deque)
    prompt_length: int = field(init=False)
    cached_tokens: int | None = None  # set when first admitted
    forced_tokens: int = 0
    times_passed: int = 0  # by later jobs, while it was queued
    is_hurried: bool = False  # It has passed a long prompt that is being read.
    stop_reason: StopReason | None = None
    outcome: Finished | None = None
    has_ended: bool = False
    guesses: Guesses = field(default_factory=Guesses)
    _dates: DateRepair | None = field(init=False)
    _written: int = field(init=False)
    _is_rewriting: bool = False

    def __post_init__(self) -> None:
        self._written = self.prompt_length = len(self.tokens)
        self._dates = DateRepair(self.constraint, self.vocabulary) if self.constraint else None

    @property
    def needs_rewrite(self) -> bool:
        """If so, it must leave the cache for `rewrite` before it samples again."""
        return bool(self._dates and self._dates.is_due and not self.stop_reason)

    @property
    def reply_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    def unencoded(self, cached: int) -> Picture | None:
        """The first image that it must evaluate, and that has no embeddings yet."""
        return next((s.picture for s in self.segments if s.end > cached and s.picture.rows is None), None)

    def run_length(self, start: int, most: int) -> int:
        """How many tokens from `start` on can share a batch, which holds either tokens or embeddings."""
        if not self.segments or start >= self.prompt_length:
            return most
        is_image = self.tokens[start] < 0
        return next((at for at in range(most) if (self.tokens[start + at] < 0) != is_image), most)

    def embeddings(self, start: int, count: int) -> list[NDArray[np.float32]]:
        return [
            s.picture.rows[max(0, start - s.start) : start + count - s.start]
            for s in self.segments
            if s.start < start + count and start < s.end and s.picture.rows is not None
        ]

    def sample(self, logits: int) -> None:
        """Add one token drawn from `logits`, and any that it forces."""
        if self.logprobs:
            self.logprobs.keep(logits)
        if self.due:
            self._append(self.due.popleft())
            self.forced_tokens += 1
        else:
            self._draw(logits)
        if self.logprobs:
            self.logprobs.add(self.tokens[-1])
        if not (self.due or (self._dates and self._dates.is_free)):
            self.force()

    def force(self) -> None:
        """Add the tokens that need no sampling."""
        if self._is_rewriting and self._dates:
            self._is_rewriting = False
            self._dates.spend()
            return
        budget = self.thinking
        if budget and self.reply_length >= budget.tokens and not self.stop_reason:
            closing = budget.closing(self._text(self.prompt_length))
            self.thinking = budget if closing is None else None
            self._extend(closing or [])
        if self.constraint and self.forces_tokens and not (self.stop_reason or self.due):
            self._extend(self.constraint.forced())

    def rewrite(self) -> None:
        assert self._dates
        del self.tokens[-self._dates.held :]
        if self.logprobs:
            self.logprobs.take_back(self._dates.held)
        self.guesses.open.clear()
        self._extend(self._dates.replacement())
        self._is_rewriting = True
        if not self.due:
            self.force()

    def _draw(self, logits: int) -> None:
        self.sampler.penalise(logits)
        for token in self.vocabulary.suppressed:
            self.sampler.ban(logits, token)
        token = self.sampler.draw(logits)
        # One check is far cheaper than a mask, and a redraw leaves the allowed tokens' odds as they were.
        if self.constraint and self._dates and (self._dates.is_free or not self.constraint.allows(token)):
            if self._dates.takes(token):
                self.tokens.append(token)
                self.stop_reason = "max_tokens" if len(self.tokens) >= self.length_limit else None
                return
            token = self.sampler.draw(logits, self.constraint.repairs())
        self.sampler.record(token)
        self._append(token)

    def _extend(self, tokens: list[int]) -> None:
        if self.logprobs:
            self.due += tokens
            return
        for token in tokens:
            self.forced_tokens += 1
            self._append(token)
            if self.stop_reason:
                break

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.vocabulary.end_tokens:
            self.stop_reason = "end_turn"
            return
        if self.constraint and self._dates:
            self.constraint.advance(token)
            self._dates.follow(token)
        if self.constraint and self.constraint.finished:
            self.stop_reason = "end_turn"
        elif len(self.tokens) >= self.length_limit:
            self.stop_reason = "max_tokens"

    def flush(self) -> None:
        """Hand the new text to the consumer, in one piece so that it wakes once."""
        end = len(self.tokens) - (self._dates.held if self._dates and not self.stop_reason else 0)
        if self.logprobs:
            self.logprobs.release(end - self._written)
        text, self._written = self._text(self._written, end), end
        self.stream.write_nowait(text)
        if self.reader:
            self.reader.feed(text)
            self.stop_reason = "stop_sequence" if self.reader.is_stopped else self.stop_reason

    def _text(self, start: int, end: int | None = None) -> bytes:
        pieces, ends = self.vocabulary.pieces, self.vocabulary.end_tokens
        return b"".join([pieces[token] for token in self.tokens[start:end] if token not in ends])

    def end(self, error: BaseException | None) -> None:
        self.has_ended = True
        if self.stop_reason and not self.outcome:
            usage = Usage(self.prompt_length, self.reply_length, self.cached_tokens or 0, cost_usd=0.0)
            self.outcome = Finished(self.stop_reason, usage)
        self.stream.close(error)
