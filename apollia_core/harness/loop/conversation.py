"""`Conversation`: a history that outlives one call of `react`."""

from __future__ import annotations

from dataclasses import dataclass, field

from apollia_core.types import NO_USAGE, Message, Usage


@dataclass
class Conversation:
    """Give it to `react` as `history=`, to one call at a time.

    `messages` is what the model is sent, and shrinks when it is compacted. `transcript` keeps every message
    that `react` added. `usage` is the total of its calls, summaries included.
    """

    messages: list[Message] = field(default_factory=list)
    usage: Usage = NO_USAGE
    transcript: list[Message] = field(default_factory=list, repr=False)
