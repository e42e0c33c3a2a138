"""Fits a conversation to a chat template: what the template would drop or refuse is written another way."""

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

_LONGEST_REPEATED = 600  # characters of a request
_FILLERS = {"user": Turn("user", "Go on."), "assistant": Turn("assistant", "OK.")}


@dataclass(frozen=True, slots=True)
class Abilities:
    """What a template shows by itself."""

    tools: bool = True
    unions: bool = True  # types given by `anyOf`, or as a list
    calls: bool = True
    parallel_calls: bool = True
    text_with_calls: bool = True
    results: bool = True
    system: bool = True
    several_systems: bool = True  # at the start
    later_system: bool = True
    no_user: bool = True  # a conversation in which no user speaks
    any_order: bool = True  # rather than user and assistant in turn


def fit(
    turns: Sequence[Turn], tools: Sequence[ToolSpec], can: Abilities, syntax: Syntax, profile: Profile
) -> tuple[Sequence[Turn], str]:
    """The turns to render, and the first words of the reply."""
    if not can.several_systems:
        leading = list(itertools.takewhile(lambda turn: turn.role == "system", turns))
        turns = [*([_joined(leading)] if leading else []), *turns[len(leading) :]]
    if tools and not can.tools:
        turns = with_tool_prompt(turns, tools, syntax, profile)
    if not can.parallel_calls:
        turns = _one_call_a_turn(turns)
    if can.calls and not can.text_with_calls:
        turns = [part for turn in turns for part in _text_then_calls(turn)]
    if not can.calls:  # Exactly as the model writes them, so that their tokens stay cached.
        turns = [
            replace(t, text=t.text + write_calls(syntax, t.calls), calls=()) if t.calls else t for t in turns
        ]
    turns, lead = _with_answer_leads(turns, profile.answer_lead)
    if not can.results:
        turns = _results_as_text(turns, profile)
    if not (can.system and can.later_system):
        turns = _systems_as_user(turns, keep_leading=can.system)
    if not (can.no_user or any(turn.role == "user" for turn in turns)):
        at = sum(1 for _ in itertools.takewhile(lambda turn: turn.role == "system", turns))
        turns = [*turns[:at], _FILLERS["user"], *turns[at:]]
    if not can.any_order:
        turns = _alternating(turns)
    return turns, lead


def _joined(turns: Sequence[Turn]) -> Turn:
    return replace(turns[-1], text="\n\n".join(turn.text for turn in turns if turn.text))


def _text_then_calls(turn: Turn) -> list[Turn]:
    return (
        [Turn("assistant", turn.text), replace(turn, text="")] if turn.calls and turn.text.strip() else [turn]
    )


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
    request, has_reasoned = "", False
    for is_input, group in itertools.groupby(turns, lambda turn: turn.role in ("tool", "user")):
        run = list(group)
        request = next((turn.text for turn in reversed(run) if turn.role == "user"), request)
        has_reasoned = run[-1].role != "user" and (has_reasoned or any(turn.reasoning for turn in run))
        if is_input and any(turn.role == "tool" for turn in run):
            # A model that reasons keeps track of its task, and takes a reminder for a new request.
            advice = profile.after_reasoned_results if has_reasoned else profile.after_results
            advice = profile.after_error if any(turn.is_error for turn in run) else advice
            advice = Template(advice).safe_substitute(
                request=request if len(request) <= _LONGEST_REPEATED else "see above."
            )
            parts = [*map(written, run), advice if run[-1].role == "tool" else ""]
            run = [Turn("user", "\n\n".join(filter(None, parts)))]
        plain += run
    return plain


def _systems_as_user(turns: Sequence[Turn], *, keep_leading: bool) -> list[Turn]:
    """Each joins the user's turn beside it. It keeps its place, so the tokens before it stay cached."""
    fitted: list[Turn] = []
    for is_input, group in itertools.groupby(turns, lambda turn: turn.role in ("system", "user")):
        run = list(group)
        kept = (
            list(itertools.takewhile(lambda t: t.role == "system", run))
            if keep_leading and not fitted
            else []
        )
        if is_input and any(turn.role == "system" for turn in run[len(kept) :]):
            run = [*kept, replace(_joined(run[len(kept) :]), role="user")]
        fitted += run
    return fitted


def _alternating(turns: Sequence[Turn]) -> list[Turn]:
    """Templates that insist on this count neither calls nor results."""
    fitted: list[Turn] = []
    due = "user"
    for (role, has_calls), group in itertools.groupby(turns, lambda turn: (turn.role, bool(turn.calls))):
        if role in ("system", "tool"):
            fitted += group
        elif has_calls:
            is_first = all(turn.role == "system" for turn in fitted)
            fitted += [*([_FILLERS["user"]] if is_first else []), *group]
            due = "assistant" if is_first else due
        else:
            fitted += [*([] if role == due else [_FILLERS[due]]), _joined(list(group))]
            due = "assistant" if role == "user" else "user"
    return fitted
