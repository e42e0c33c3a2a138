"""Prompts of a chosen length, and the timing of a streamed reply."""

from __future__ import annotations

import random
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from apollia_core.bench.report.results import Skipped
from apollia_core.libllama.model import Model
from apollia_core.libllama.vocabulary import Vocabulary
from apollia_core.llm.proxy import LlmProxy
from apollia_core.llm.request import Options
from apollia_core.types import Usage

_FEWEST_TOKENS = 8
_PEOPLE = ("the cook", "the first mate", "a passenger", "the engineer", "the captain", "the ship's doctor")
_PLACES = ("Brest", "Porto", "Dakar", "Recife", "Valparaiso", "Papeete", "Hobart", "Colombo", "Aden")
_WEATHER = ("thick fog", "a steady westerly", "flat calm", "heavy rain", "a long swell", "clear skies")
_DEEDS = (
    "mended the torn awning",
    "sighted a pod of whales",
    "counted the remaining stores",
    "argued about the charts",
    "found water in the forward hold",
    "traded coffee with a fishing boat",
    "stood a double watch",
)
_SUBJECTS = (
    "a lighthouse keeper", "a lost letter", "a mountain village", "an old violin",
    "a night train", "a young baker", "a flooded library", "a stubborn goat",
)  # fmt: skip
_SETTINGS = (
    "in winter", "during a festival", "after a storm", "far in the future",
    "in ancient Rome", "on an island", "in a big city", "in the desert",
)  # fmt: skip

STORIES = [f"Write a very long story about {what}, set {where}." for what in _SUBJECTS for where in _SETTINGS]


def logbook(model: Path, tokens: int) -> str:
    """A ship's log of that many of the model's tokens. A shorter one is the start of a longer one."""
    choose = random.Random(0).choice
    entries = (
        f"Day {day}: {choose(_WEATHER)} off {choose(_PLACES)}; {choose(_PEOPLE)} {choose(_DEEDS)}.\n"
        for day in range(1, tokens // 10 + 2)
    )
    loaded = Model(model, vocab_only=True)
    try:
        vocabulary = Vocabulary(loaded)
        kept = vocabulary.tokenize("".join(entries))[:tokens]
        return b"".join(vocabulary.pieces[token] for token in kept).decode()
    finally:
        loaded.close()


@dataclass(frozen=True, slots=True)
class Timing:
    """When the request left and its first and last text came, on a clock that all processes share."""

    start: float
    first: float
    last: float
    usage: Usage

    @property
    def rate(self) -> float:
        """Tokens a second after the first."""
        if self.usage.completion_tokens < _FEWEST_TOKENS or self.last == self.first:
            raise Skipped(f"a reply of {self.usage.completion_tokens} tokens is too short to time")
        return (self.usage.completion_tokens - 1) / (self.last - self.first)


async def timed_reply(llm: LlmProxy, context: str, request: str, **options: Unpack[Options]) -> Timing:
    messages = [{"role": "system", "content": context}] if context else []
    stream = llm.stream([*messages, {"role": "user", "content": request}], **options)
    start = time.monotonic()
    arrivals = [time.monotonic() async for _ in stream]
    arrivals = arrivals or [time.monotonic()]
    assert stream.response is not None
    return Timing(start, arrivals[0], arrivals[-1], stream.response.usage)
