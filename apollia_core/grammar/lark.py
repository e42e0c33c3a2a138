"""A grammar being written, in llguidance's Lark syntax."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable

from llguidance import LLMatcher, LLParserLimits

from apollia_core.lanes import stop_if_cancelled
from apollia_core.schemas.caching import cached_by_size
from apollia_core.schemas.limits import MAX_GRAMMAR_SECONDS
from apollia_core.toolcalls.writing import write_json

LIMITS = LLParserLimits(max_items_in_row=20_000, initial_lexer_fuel=10_000_000, verbose_errors=False)
LONGEST_GAP = 64  # characters of whitespace in a row
ANYTHING = "/(?s:.*)/"


def text(literal: str) -> str:
    return write_json(literal).replace("\x7f", "\\u007f") if literal else ""


@cached_by_size
def compiles(body: str) -> bool:
    """For a terminal's body, or a `%json` rule."""
    grammar = f"start: {body}" if body.startswith("%") else f"start: T\nT: {body}"
    return not LLMatcher.validate_grammar(f"%llguidance {{}}\n{grammar}", limits=LIMITS)


class Rules:
    """Equal rules are shared.

    A `usual` grammar has only the layout in which history writes a call, and an `ordered` one has keys in
    the schema's order. They never constrain a reply: what they would force is a good guess.
    """

    def __init__(self, *, usual: bool = False, ordered: bool = False, started: float = math.inf) -> None:
        self._started = started  # by `time.thread_time`
        self.usual, self.ordered = usual, ordered
        self.unenforced: dict[str, None] = {}
        self._names: dict[tuple[str, str], str] = {}
        self._defined: list[str] = []
        self._reserved = 0
        self._gap = self.terminal(rf"/[ \t\r\n]{{1,{LONGEST_GAP}}}/") + "?"

    def grammar(self, start: str) -> str:
        lines = [f"{name}{attribute}: {body}" for (body, attribute), name in self._names.items()]
        return "\n".join(["%llguidance {}", f"start: {start}", *lines, *self._defined])

    def gap(self, usually: str = "") -> str:
        """Whitespace, in a rule or a terminal."""
        return text(usually) if self.usual else self._gap

    def rule(self, body: str, attribute: str = "") -> str:
        return self._names.setdefault((body, attribute), f"r{len(self._names)}")

    def terminal(self, body: str) -> str:
        self._check_time()
        return self._names.setdefault((body, " "), f"T{len(self._names)}")

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(option.strip() or '""' for option in options))

    def until(self, body: str) -> str:
        """A lexeme that ends as soon as it matches, even inside a token."""
        return self.rule(self.terminal(body), "[lazy]")

    def reserve(self) -> str:
        self._check_time()
        self._reserved += 1
        return f"n{self._reserved}"

    def define(self, name: str, options: Iterable[str]) -> None:
        self._defined.append(f"{name}: " + "\n  | ".join(options))

    def _check_time(self) -> None:
        stop_if_cancelled()
        if time.thread_time() - self._started > MAX_GRAMMAR_SECONDS:
            raise ValueError(
                f"the tools and schema take more than {MAX_GRAMMAR_SECONDS} s to make a grammar of"
            )
