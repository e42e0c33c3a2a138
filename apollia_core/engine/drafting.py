"""Guesses a reply's next tokens from its grammar, its own context and recent replies.

A guess only adds rows to a batch. The sampler runs as it would without it, and a row is used only if
the sampler drew the guessed token, so the distribution is unchanged.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from apollia_core.engine.matching import longest_echo

LONGEST_MATCH = 8
LONGEST_DRAFT = 16
REMEMBERED_TOKENS = 16_384
LARGE_PASS = 32  # rows; from here on, reading the weights is a small part of a pass

_SEPARATOR = -1
_USUAL, _USUAL_PRIOR = 0, 0.95  # the kind of a grammar's guesses; an echo's is the length of its match
_MEMORY = 0.98  # of each outcome, per later one of its kind
_OWN_EVIDENCE = 4  # outcomes after which a request's record counts as much as everyone's


class PassCost:
    """Learns the time of a forward pass, as a fixed part and a part per row."""

    def __init__(self) -> None:
        self.fixed = 0.0
        self.per_row = 0.0

    def record(self, rows: int, seconds: float) -> None:
        if rows >= LARGE_PASS or not self.per_row:
            self.per_row = _blend(
                self.per_row, max(seconds - self.fixed, seconds / 4) / max(rows, LARGE_PASS)
            )
        if rows < LARGE_PASS:
            self.fixed = _blend(self.fixed, max(seconds - rows * self.per_row, seconds / 10))

    def break_even(self, streams: int, rows: int) -> float:
        """The chance of acceptance at which a guess pays: it risks `rows`, and saves a share of a pass."""
        risk = rows * self.per_row
        return risk / (risk + self.fixed / streams) if self.fixed else 1.0


def _blend(average: float, value: float) -> float:
    # One pass that the system interrupted must not spoil the estimate.
    return 0.8 * average + 0.2 * min(value, 3 * average) if average else value


@dataclass(slots=True)
class Record:
    """How often guesses of each kind came true, recent ones counting more."""

    hits: dict[int, float] = field(default_factory=dict)
    tries: dict[int, float] = field(default_factory=dict)

    def add(self, kind: int, hit: bool) -> None:
        self.hits[kind] = self.hits.get(kind, 0) * _MEMORY + hit
        self.tries[kind] = self.tries.get(kind, 0) * _MEMORY + 1

    def chance(self, kind: int, prior: float) -> float:
        return (self.hits.get(kind, 0) + _OWN_EVIDENCE * prior) / (self.tries.get(kind, 0) + _OWN_EVIDENCE)


@dataclass(slots=True)
class Guesses:
    """One request's record, and the guesses whose outcome is not known yet."""

    record: Record = field(default_factory=Record)
    position: int = 0
    open: list[tuple[int, int]] = field(default_factory=list)  # token, kind


class Drafter:
    """llama.cpp runs a recurrent model once for each length of share, so a draft in company costs a pass.

    A wrong draft then takes the whole share back, which should be one token of a lone reply.
    """

    def __init__(self, lone_only: bool = False, *, echoes: bool = True) -> None:
        self.echoes = echoes
        self.lone_only = lone_only
        self._replies = array("i")
        self._record = Record()

    def remember(self, reply: array[int]) -> None:
        self._replies += reply
        self._replies.append(_SEPARATOR)
        del self._replies[:-REMEMBERED_TOKENS]

    def draft(
        self,
        tokens: array[int],
        guesses: Guesses,
        least_chance: float,
        limit: int,
        likely: Callable[[list[int]], list[int]] | None = None,
    ) -> list[int]:
        """Up to `limit` tokens that, all together, follow `tokens` with at least `least_chance`."""
        self._score(tokens, guesses)
        text = tokens[-LONGEST_MATCH:]
        draft: list[int] = []
        usual: list[int] = []
        chance = 1.0
        while len(draft) < min(limit, LONGEST_DRAFT):
            if usual := usual or (likely(draft) if likely else []):
                token, kind, prior = usual.pop(0), _USUAL, _USUAL_PRIOR
            else:
                token, kind = self._echo(text, tokens)
                if not kind or token < 0:  # A negative token is part of an image.
                    break
                prior = abs(kind) / (abs(kind) + 3)
            # A guess too weak to send is still scored, for free, so drafting resumes when it would pay.
            guesses.open.append((token, kind))
            chance *= guesses.record.chance(kind, self._record.chance(kind, prior))
            if chance < least_chance:
                break
            draft.append(token)
            text.append(token)
        return draft

    def _echo(self, text: array[int], tokens: array[int]) -> tuple[int, int]:
        """What followed `text` before, and the length of the match: negative if in another reply."""
        if not self.echoes:
            return 0, 0
        length, token = longest_echo(text, tokens, LONGEST_MATCH)
        other_length, other_token = longest_echo(text, self._replies, LONGEST_MATCH)
        is_better = other_length > length and other_token != _SEPARATOR
        return (other_token, -other_length) if is_better else (token, length)

    def _score(self, tokens: array[int], guesses: Guesses) -> None:
        for (token, kind), actual in zip(guesses.open, tokens[guesses.position :], strict=False):
            self._record.add(kind, token == actual)
            guesses.record.add(kind, token == actual)
            if token != actual:
                break
        guesses.position, guesses.open = len(tokens), []
