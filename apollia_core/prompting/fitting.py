"""Fits a conversation to a chat template: what the template cannot show is written as plain turns."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from string import Template

from apollia_core.prompting.profiles import Profile
from apollia_core.prompting.tool_prompt import with_tool_prompt
from apollia_core.prompting.turns import Turn
from apollia_core.toolcalls.dialects import Syntax
from apollia_core.toolcalls.writing import write_calls
from apollia_core.types import ToolSpec


@dataclass(frozen=True, slots=True)
class Abilities:
    """What a template shows by itself."""

    tools: bool = True
    calls: bool = True
    parallel_calls: bool = True
    results: bool = True
    system: bool = True


def fit(
    turns: Sequence[Turn], tools: Sequence[ToolSpec], can: Abilities, syntax: Syntax, profile: Profile
) -> tuple[Sequence[Turn], str]:
    """The turns to render, and the first words of the reply."""
    if tools and not can.tools:
        turns = with_tool_prompt(turns, tools, syntax, profile)
    if not can.parallel_calls:
        turns = _one_call_a_turn(turns)
    if not can.calls:  # Exactly as the model writes them, so that their tokens stay cached.
        turns = [
            replace(t, text=t.text + write_calls(syntax, t.calls), calls=()) if t.calls else t for t in turns
        ]
    turns, lead = _with_answer_leads(turns, profile.answer_lead)
    if not can.results:
        turns = _results_as_text(turns, profile)
    if not can.system:
        turns = _system_as_user(turns)
    return turns, lead


def _one_call_a_turn(turns: Sequence[Turn]) -> list[Turn]:
    """Give each call a turn of its own, followed by its result."""
    fitted: list[Turn] = []
    waiting: list[Turn] = []
    for turn in turns:
        if turn.role == "tool":
            answered = [other for other in waiting if other.calls[0].id == turn.call_id][:1]
            waiting = [other for other in waiting if other not in answered]
            fitted += [*answered, turn]
            continue
        fitted += waiting
        waiting = [Turn("assistant", calls=(call,)) for call in turn.calls]
        if waiting:
            waiting[0] = replace(turn, calls=turn.calls[:1])
        else:
            fitted.append(turn)
    return fitted + waiting


def _with_answer_leads(turns: Sequence[Turn], answer_lead: str) -> tuple[list[Turn], str]:
    """Start each reply to successful results with `answer_lead`, and return the next reply's lead."""
    led, lead = [], ""
    for is_result, group in itertools.groupby(turns, lambda turn: turn.role == "tool"):
        run = list(group)
        if lead and run[0].role == "assistant":
            run[0] = replace(run[0], text=lead + run[0].text)
        lead = answer_lead if is_result and not any(turn.is_error for turn in run) else ""
        led += run
    return led, lead


def _results_as_text(turns: Sequence[Turn], profile: Profile) -> list[Turn]:
    """Turn each run of results into a user turn, joined to the next: roles may have to alternate."""

    def written(turn: Turn) -> str:
        wording = Template(profile.error if turn.is_error else profile.result)
        return wording.safe_substitute(name=turn.name, text=turn.text) if turn.role == "tool" else turn.text

    plain: list[Turn] = []
    for is_input, group in itertools.groupby(turns, lambda turn: turn.role in ("tool", "user")):
        run = list(group)
        if is_input and any(turn.role == "tool" for turn in run):
            advice = profile.after_error if any(turn.is_error for turn in run) else profile.after_results
            parts = [*map(written, run), advice if run[-1].role == "tool" else ""]
            run = [Turn("user", "\n\n".join(filter(None, parts)))]
        plain += run
    return plain


def _system_as_user(turns: Sequence[Turn]) -> list[Turn]:
    merged: list[Turn] = []
    for turn in turns:
        if turn.role == "system":
            turn = Turn("user", turn.text)
        if merged and merged[-1].role == turn.role == "user":
            turn = Turn("user", f"{merged.pop().text}\n\n{turn.text}")
        merged.append(turn)
    return merged
