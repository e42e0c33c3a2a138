"""Reads a `pattern` as JavaScript does, with the spellings of Python and of lax JavaScript understood too."""

from __future__ import annotations

import re

_ESCAPE = r"\\(?:[pPux]\{[^}]{0,99}\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|c[A-Za-z]|k<\w+>|.)"
_PART = re.compile(
    rf"\[\^?(?:\\.|[^\]\\])*+(?:\]|\\?\Z)|{_ESCAPE}|\((?:\?(?:P?<\w+>|<?[=!]|[a-z-]*[:)]))?|(?:[*+?]|\{{(?:\d*+,)?\d++\}}|\{{\d+,\}})\??|.",
    re.DOTALL,
)
_MEMBER = re.compile(f"{_ESCAPE}|.", re.DOTALL)
_SET = re.compile(r"\\[dwspDWSP]")
_SYNTAX = frozenset("^$\\.*+?()[]{}|/")
_RENAMED = {r"\A": "^", r"\Z": "$", r"\z": "$", "{": r"\{", "}": r"\}", "]": r"\]"}


def parts(pattern: str) -> list[str]:
    """Its characters, classes, escapes, quantifiers and the brackets of its groups, in strict ECMA-262."""
    return [_strict(part) for part in _PART.findall(pattern)]


def members(character_class: str) -> tuple[str, list[str]]:
    """The opening of a class, and what it lists. The dash of a range is a member too."""
    opening = "[^" if character_class.startswith("[^") else "["
    return opening, _MEMBER.findall(character_class[len(opening) : -1])


def _strict(part: str) -> str:
    if part[0] == "[" and part[-1] != "]":  # Unclosed, which the validator reports.
        return part
    if len(part) > 1 and part[0] == "[":
        opening, listed = members(part)
        for at, member in enumerate(listed[1:-1], 1):
            if member == "-" and (_SET.match(listed[at - 1]) or _SET.match(listed[at + 1])):
                listed[at] = r"\-"
        return opening + "".join(member if member == r"\-" else _unescaped(member) for member in listed) + "]"
    if len(part) > 1 and part[0] in "({":
        return part.replace("(?P<", "(?<").replace("{,", "{0,")
    return _RENAMED.get(part) or _unescaped(part)


def _unescaped(part: str) -> str:
    is_needless = len(part) == 2 and part[0] == "\\" and not part[1].isalnum() and part[1] not in _SYNTAX
    return part[1] if is_needless else part


def least_length(pattern: str) -> int:
    """The length that its longest branch cannot go below."""
    groups = [[0, 0, 0]]  # for each open one: its longest finished branch, the present one, and the last item
    for part in parts(pattern):
        group = groups[-1]
        if part[0] == "(" and part[-1] != ")":
            groups.append([0, 0, 0])
        elif part == "|":
            group[:] = max(group[:2]), 0, 0
        elif count := re.match(r"\{(\d{1,20})|[*?]", part):
            group[1] += group[2] * (int(count[1] or 0) - 1)
        elif part[0] != "+":
            size = max(groups.pop()[:2]) if part == ")" and len(groups) > 1 else int(part not in "^$")
            groups[-1][1:] = groups[-1][1] + size, size
    return max(groups[0][:2])
