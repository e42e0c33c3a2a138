"""A reply that is held to choices, a regular expression or a Lark grammar."""

from __future__ import annotations

import functools

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from apollia_core.grammar.lark import LIMITS, text
from apollia_core.types import Pattern


def as_rule(pattern: Pattern) -> str:
    """The body of a Lark rule. Raises ValueError for a pattern that does not compile."""
    if pattern.kind == "choices":
        # One lexeme: as rules, "New" would end before " York" could be seen.
        grammar = f"start: CHOICE\nCHOICE: {' | '.join(map(text, pattern.choices))}"
    else:
        grammar = f"start: /{regex_to_lark(pattern.source)}/" if pattern.kind == "regex" else pattern.source
    # Checked alone first, so that it cannot close the braces below.
    if problem := LLMatcher.validate_grammar(f"%llguidance {{}}\n{grammar}", limits=LIMITS):
        raise ValueError(f"the {pattern.kind} cannot be used: {problem[:500]}")
    return f"%lark {{\n{grammar}\n}}"


def matches(pattern: Pattern, reply: str) -> bool:
    if pattern.kind == "choices":
        return reply in pattern.choices
    matcher = LLMatcher(_bytes(), f"start: {as_rule(pattern)}", log_level=0, limits=LIMITS)
    return matcher.consume_tokens(list(reply.encode())) and matcher.is_accepting()


@functools.cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")
