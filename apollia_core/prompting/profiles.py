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
        "You can call tools. To call them, write this and nothing else, with their names and arguments:\n"
        "$example\n"
        "You will get their results, and can then call more. Whenever you need no tool, answer in plain text."
    )
    example_calls: int = 2
    short_parameters: bool = False  # a list with Python's type names, in place of a JSON Schema
    # For a template that cannot mark results, which then become a user's turn.
    result: str = "$name returned:\n$text"
    error: str = "$name failed:\n$text"
    after_results: str = ""
    after_reasoned_results: str = ""  # in its place, once the model has reasoned about the request
    after_error: str = ""
    answer_lead: str = ""  # the first words of a reply to successful results
    schema_prompt: str = (
        "Answer with JSON that fits this schema:\n$schema\nWrite it in this form, and nothing else:\n$form"
    )
    value_prompt: str = "Give only the answer, as $form."  # in its place, for a number, a choice or the like
    choices_prompt: str = "Answer with one of these lines, exactly as it is written:\n$choices"
    template_edits: tuple[tuple[str, str], ...] = ()  # for `re.sub`, on the template's source


_SMOLLM2 = Profile(
    tool_prompt="You are a specialist in function calling. You get a question and some functions. "
    "Decide whether any of the functions can do what is asked.\n"
    "If so, write one call for each thing that is asked, in this format and with no other text:\n$example\n"
    "If not, or if the question lacks a required parameter, say so and refuse.",
    # It was never trained on results, and repeats its call when it sees one. So we begin its answer.
    after_results="Answer my question in plain text, using this result.",
    after_error="Correct the call, or tell me in plain text what went wrong.",
    answer_lead="Here is the answer in plain words:\n\n",
)
_TAGGED = "<tool_response>\n$text\n</tool_response>"
_SMOLLM3 = Profile(
    result=_TAGGED,  # Its template shows a result as the user's words, and it then repeats its call.
    error=_TAGGED,
    # It takes each result for a new conversation: it stops after one call, and gives up after an error.
    after_results="My request was: $request\n"
    "If it needs another call, make it now. Otherwise answer in plain text.",
    # When it reasons, it reads its tool prompt as an order to put the call in its answer again.
    after_reasoned_results="That call is done, so do not write it again. "
    "If you now have what I asked for, answer in plain text. If not, make the next call.",
    after_error="Call the tool that finds the right value.",
    template_edits=(
        (  # Shown its earlier steps with no reasoning, it stops reasoning.
            r'\{\{- content\.lstrip\("\\n"\) \+',
            r'{{- ("<think>" ~ message.reasoning ~ "</think>\\n" '
            r'if message.reasoning and reasoning_mode == "/think" else "") + content.lstrip("\\n") +',
        ),
        # Today's date goes after the tools, or their tokens would leave the cache each midnight.
        (
            r'(?s)(\{\{- "Today Date: " ~ today ~ "\\n" -\}\})(.*\{\{- "\\n\\n" -\}\})',
            r"{%- if not tools -%}\1{%- endif -%}\2{%- if tools -%}\1{%- endif -%}",
        ),
    ),
)
_TEMPLATE = "tokenizer.chat_template"

# Each with the patterns that a file's metadata must match. The first that fits is taken.
_FAMILIES: dict[str, tuple[dict[str, str], Profile]] = {
    "smollm3": ({_TEMPLATE: r"(?s)^(?=.*named SmolLM,).*think"}, _SMOLLM3),
    "smollm2-1.7b": (
        {_TEMPLATE: "named SmolLM,", "llama.embedding_length": "^2048$"},
        replace(_SMOLLM2, example_calls=1, short_parameters=True),  # Shown two calls, it adds a second.
    ),
    "smollm2": ({_TEMPLATE: "named SmolLM,"}, _SMOLLM2),
    "firefunction": (  # Its template needs two variables that no other does.
        {_TEMPLATE: "Available functions as JSON spec"},
        Profile(template_edits=((r"\A", '{%- set functions, datetime = "", strftime_now("%Y-%m-%d") -%}'),)),
    ),
    "k2-horizon": (  # Its template refuses an assistant's turn that has no reasoning.
        {_TEMPLATE: "Assistant message is missing a thinking field"},
        Profile(
            template_edits=(
                (
                    r'(?s)\{\{- raise_exception\("Assistant message is missing.*?\}\}',
                    "{%- set thinking_content, think_tag = '', 'ifm|think' -%}",
                ),
            )
        ),
    ),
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
