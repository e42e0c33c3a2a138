"""Takes a small model's guesses out of its calls, by how sure it was of each token.

Asked for something that no tool does, it hesitates, calls one anyway and invents the arguments. Neither sign
is enough: it also hesitates over a terse request. And it fills in optional arguments that nobody asked for.
The figures were chosen on BFCL's tuning cases and on everyday requests.
"""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from apollia_core.engine.tool_prompt import optional_parameters
from apollia_core.types import Request

logger = logging.getLogger("apollia_core.review")

_DOUBTFUL_CALL = 0.75  # a chance of about one in two
_DOUBTFUL_ARGUMENT = 0.29  # about three in four
_INVENTION_WEIGHT = 3
_PROSE_WORDS = 4  # Any wording of free text is unlikely, so its doubt says nothing.
_CALL_HEAD = re.compile(r'(?:, )?(\{"name": "([^"]*)", "arguments": \{)')
_STRING_ARGUMENT = re.compile(r'(?:, )?"[^"]*": "')
_WORD = re.compile(r"[^\W_]+")
_decode = json.JSONDecoder().raw_decode


@dataclass(frozen=True, slots=True)
class _Argument:
    text: str
    key: str
    value: Any
    doubt: float

    @property
    def is_prose(self) -> bool:
        return isinstance(self.value, str) and len(self.value.split()) >= _PROSE_WORDS


@dataclass(frozen=True, slots=True)
class _Call:
    head: str
    name: str
    arguments: list[_Argument]
    doubt: float
    end: int | None  # None if unfinished


class Review:
    """For one request, whose calls are a JSON list after `opening`."""

    def __init__(self, request: Request, opening: str, enough_conviction: float) -> None:
        self.opening = opening
        self._enough_conviction = enough_conviction
        self._optional = {
            (tool.name, key) for tool in request.tools for key in optional_parameters(tool) or ()
        }
        self._said = " ".join(message["content"] for message in request.messages).casefold()

    def withdraws(self, text: str, conviction: float, doubts: Mapping[int, float]) -> bool:
        """Whether the first call is a guess, however `text` goes on. Later ones only follow its lead."""
        if (call := next(_read(text, len(self.opening), doubts), None)) is None:
            return False
        doubt = call.doubt - sum(argument.doubt for argument in call.arguments if argument.is_prose)
        required = [
            argument for argument in call.arguments if (call.name, argument.key) not in self._optional
        ]
        invented = sum(argument.doubt for argument in required if self._is_invented(argument))
        weighted = doubt + (_INVENTION_WEIGHT - 1) * invented
        if is_guess := doubt > _DOUBTFUL_CALL and conviction - weighted < self._enough_conviction:
            logger.info("withdrew a guessed call of %s", call.name)
        return is_guess

    def without_guesses(self, text: str, doubts: Mapping[int, float]) -> str:
        """`text` less its guessed optional arguments. An unfinished call is left for the parser to report."""
        calls, end = [], 0
        for call in _read(text, len(self.opening), doubts):
            if call.end is not None:
                calls.append(call.head + ", ".join(self._meant_arguments(call)) + "}}")
                end = call.end
        return self.opening + ", ".join(calls) + text[end:] if calls else text

    def _meant_arguments(self, call: _Call) -> Iterator[str]:
        """Only strings are left out: a number or a flag is seldom in the user's own words."""
        is_guessing = False  # After one guess, the model is sure of more like it.
        for argument in call.arguments:
            can_go = (call.name, argument.key) in self._optional and isinstance(argument.value, str)
            is_unsure = is_guessing or argument.doubt > _DOUBTFUL_ARGUMENT
            if can_go and is_unsure and self._is_invented(argument):
                logger.info("left a guessed %r out of a call of %s", argument.key, call.name)
                is_guessing = True
            else:
                yield argument.text

    def _is_invented(self, argument: _Argument) -> bool:
        words = _WORD.findall(str(argument.value).casefold())
        return not argument.is_prose and not all(word in self._said for word in words)


def _read(text: str, at: int, doubts: Mapping[int, float]) -> Iterator[_Call]:
    """The grammar fixes the whitespace: one space after each colon and comma."""

    def doubt(start: int, end: int) -> float:
        return sum(doubts.get(place, 0) for place in range(start, end))

    while head := _CALL_HEAD.match(text, at):
        at, arguments = head.end(), list[_Argument]()
        try:
            while not text.startswith("}}", at):
                start = at + len(", ") if arguments else at
                key, colon = _decode(text, start)
                value, at = _decode(text, colon + len(": "))
                # The token that closes a string also decides what follows it.
                end = at - isinstance(value, str)
                arguments.append(_Argument(text[start:at], key, value, doubt(colon + 1, end)))
        except (ValueError, RecursionError):
            end = at if _STRING_ARGUMENT.match(text, at) else len(text)  # An open string may become prose.
            yield _Call(head[1], head[2], arguments, doubt(head.start(1), end), None)
            return
        at += len("}}")
        yield _Call(head[1], head[2], arguments, doubt(head.start(1), at), at)
