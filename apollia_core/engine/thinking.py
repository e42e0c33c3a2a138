"""Ends a model's reasoning once it has used its budget."""

from __future__ import annotations

import codecs

from apollia_core.prompting.builder import Prompt


class ThinkingBudget:
    """Reasoning starts a reply, so a look at the reply when it reaches the budget is enough."""

    def __init__(self, prompt: Prompt) -> None:
        self.tokens = prompt.thinking_budget or 0
        self._prompt = prompt

    def closing(self, reply: bytes) -> list[int] | None:
        """The tokens that end its reasoning, if it is reasoning. None if it is too early to tell."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        text, (opener, closer) = decoder.decode(reply).lstrip(), self._prompt.dialect.reasoning
        is_open = self._prompt.reasoning_open or text.startswith(opener)
        if closer in text or not (is_open or opener.startswith(text)):
            return []
        is_closing = any(text.endswith(closer[:size]) for size in range(2, len(closer)))
        return self._prompt.end_of_thought if is_open and not (decoder.getstate()[0] or is_closing) else None
