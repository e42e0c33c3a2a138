"""The limits on what a request holds."""

from __future__ import annotations

import math

from apollia_core.types import JsonSchema

MAX_PROMPT_CHARACTERS = 50_000_000  # Over ten million tokens.
MAX_SCHEMA_DEPTH = 100
MAX_REFERENCE_DEPTH = 1000
MAX_SCHEMA_VALUES = 200_000
MAX_CHECKS = 1_000_000  # of one value against its schema
MAX_BACKTRACKS = 100_000  # in one match of a pattern
MAX_LEAST_MATCH = 100_000  # characters in the shortest text that a pattern matches
MAX_PATTERN_SECONDS = 0.25  # of CPU time, to compile the patterns of one schema
MAX_GRAMMAR_SECONDS = 10  # of CPU time, to write a request's grammars
MAX_FORCED_CHARACTERS = 10_000  # in one string
MAX_STOP_STRINGS = MAX_STOP_LENGTH = 1000
MAX_CHOICES = 10_000
MAX_PATTERN_CHARACTERS = 1_000_000  # of a reply's regex, grammar or choices
MAX_TOP_LOGPROBS = 100
MAX_BIASED_TOKENS = 10_000
MAX_REPLIES = 128  # to one prompt
MAX_ARGUMENT_DEPTH = 256  # The tool-call parser's, so that any call that it reads can be sent back.

_CONTAINERS = (dict, list, tuple)


def check_nesting(value: object, what: str, max_depth: int, max_values: float = math.inf) -> None:
    """Refuse JSON data that would exhaust the stack of what reads it next. A cycle is too deep."""
    pending, values = [(value, 1)], 0
    while pending:
        container, depth = pending.pop()
        if not isinstance(container, _CONTAINERS):
            continue
        if depth > max_depth:
            raise ValueError(f"{what} is nested more than {max_depth} levels deep")
        if (values := values + len(container)) > max_values:
            raise ValueError(f"{what} holds more than {max_values:,} values")
        items = container.values() if isinstance(container, dict) else container
        pending += [(item, depth + 1) for item in items if isinstance(item, _CONTAINERS)]


def check_schema_size(schema: JsonSchema) -> None:
    check_nesting(schema, "the schema", MAX_SCHEMA_DEPTH, MAX_SCHEMA_VALUES)
