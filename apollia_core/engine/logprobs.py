"""The model's own log probabilities, before any penalty, bias, temperature or grammar."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping, Sequence

from apollia_core.engine.sampler import Workspace
from apollia_core.libllama.vocabulary import Vocabulary
from apollia_core.types import TokenLogprob


class Logprobs:
    """A channel beside a job's `TokenStream`. The engine fills it, and the caller empties it with `take`."""

    def __init__(self, workspace: Workspace, vocabulary: Vocabulary, alternatives: int) -> None:
        self.keep = workspace.keep
        self._workspace, self._vocabulary, self._alternatives = workspace, vocabulary, alternatives
        self._held: list[TokenLogprob] = []
        self._ready: deque[TokenLogprob] = deque()

    def add(self, token: int) -> None:
        """Record the token that follows the kept row."""
        pieces = self._vocabulary.pieces
        logprob, best = self._workspace.logprobs(token, self._alternatives)
        top = tuple(TokenLogprob(pieces[other], value, other) for other, value in best)
        self._held.append(TokenLogprob(pieces[token], logprob, token, top))

    def take_back(self, count: int) -> None:
        del self._held[-count:]

    def release(self, count: int) -> None:
        """Hand over those whose text has been written. An end token has none."""
        self._ready += [each for each in self._held[:count] if each.id not in self._vocabulary.end_tokens]
        del self._held[:count]

    def take(self) -> list[TokenLogprob]:
        return [self._ready.popleft() for _ in range(len(self._ready))]


def shares(scored: Mapping[str, Sequence[TokenLogprob]]) -> dict[str, float]:
    """How likely the reply is to begin with each choice, given that it begins with one of them.

    A reply that begins "New York" counts for that choice, and not also for "New".
    """
    totals = {choice: sum(token.logprob for token in tokens) for choice, tokens in scored.items()}
    best = max(totals.values())
    weights = {choice: math.exp(total - best) for choice, total in totals.items()}
    own = dict(weights)
    by_tokens = {tuple(token.id for token in tokens): choice for choice, tokens in scored.items()}
    lengths = sorted(set(map(len, by_tokens)), reverse=True)
    for tokens, choice in by_tokens.items():
        starts = (tokens[:length] for length in lengths if length < len(tokens))
        if shorter := next((by_tokens[start] for start in starts if start in by_tokens), None):
            own[shorter] = max(0.0, own[shorter] - weights[choice])
    total = sum(own.values())
    return {choice: weight / total for choice, weight in own.items()}
