"""What each model family needs beyond its chat template. No other module knows a family by name."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True, kw_only=True)
class Profile:
    """In the wording, `$name` is a slot."""

    # For a template that cannot list tools. The example has `example_calls` calls.
    tool_prompt: str = (
        "You are a specialist in function calling. You get a question and some functions. "
        "Decide whether any of the functions can do what is asked.\n"
        "If so, write one call for each thing that is asked, in this format and with no other text:\n"
        "$example\n"
        "If not, or if the question lacks a required parameter, say so and refuse."
    )
    example_calls: int = 2
    short_parameters: bool = False  # a list with Python's type names, in place of a JSON Schema
    # For a template that cannot show results, which then become a user's turn.
    result: str = "$name returned:\n$text"
    error: str = "$name failed:\n$text"
    after_results: str = "Answer my question in plain text, using this result."
    after_error: str = "Correct the call, or tell me in plain text what went wrong."
    answer_lead: str = ""  # the first words of a reply to successful results


# SmolLM2 was never trained on results, and repeats its call when it sees one. So we begin its answer.
_SMOLLM2 = Profile(answer_lead="Here is the answer in plain words:\n\n")
_SMOLLM2_TEMPLATE = {"tokenizer.chat_template": r"(?s)^(?!.*tools).*named SmolLM,"}

# Each with the patterns that a file's metadata must match. The first that fits is taken.
_FAMILIES: dict[str, tuple[dict[str, str], Profile]] = {
    "smollm2-1.7b": (
        _SMOLLM2_TEMPLATE | {"llama.embedding_length": "^2048$"},
        replace(_SMOLLM2, example_calls=1, short_parameters=True),  # Shown two calls, it adds a second.
    ),
    "smollm2": (_SMOLLM2_TEMPLATE, _SMOLLM2),
    "default": ({}, Profile()),
}
PROFILES = {name: profile for name, (_, profile) in _FAMILIES.items()}


def find_profile(metadata: Callable[[str], str | None], chosen: str | Profile | None = None) -> Profile:
    if isinstance(chosen, Profile):
        return chosen
    for name, (signs, profile) in _FAMILIES.items():
        if name == chosen if chosen else all(re.search(p, metadata(key) or "") for key, p in signs.items()):
            return profile
    raise ValueError(f"unknown profile {chosen!r}; choose one of {', '.join(PROFILES)}")
