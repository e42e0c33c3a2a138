"""Terminals for the strings that a schema allows, with each character written plainly or as an escape."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from llguidance import regex_to_lark

from apollia_core.lanes import stop_if_cancelled
from apollia_core.schemas.patterns import members, parts
from apollia_core.schemas.validation import validator_for

_ANY = r"[\s\S]"
_HEX = "[0-9a-fA-F]"
_PAIR = rf"\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_CONTROLS = (("\b", "b"), ("\f", "f"), ("\n", "n"), ("\r", "r"), ("\t", "t"), ("\\", r"\\"), ('"', '"'))
_LOOKAROUND = ("(?=", "(?!", "(?<=", "(?<!")
_REACHES_PAST_ASCII = re.compile(r"[^\0-~]|^\.$|^\[\^|\\[DWSspPux]")
# In a name or under a pattern nobody writes these as `\u`, but a model that is refused a token would.
_NEVER_ESCAPED = frozenset(range(0x20, 0x7F)) - frozenset(b"\"&'<>\\")
_BASIC_PLANE = (range(0xD800), range(0xE000, 0x10000))


class Unenforceable(Exception):
    pass


@dataclass(frozen=True)
class Spelling:
    """How a notation writes the inside of a string. One with no `quote` has no escapes."""

    quote: str = ""
    short_escapes: tuple[tuple[str, str], ...] = ()  # a character, and what follows the backslash

    def any(self, least: int = 0, most: int | None = None) -> str:
        return f"/{self._one_of(_ANY)}{{{least},{'' if most is None else most}}}/"

    def exactly(self, value: str) -> str:
        spelled = re.sub(r"\W", lambda found: self._only(found[0]), value, flags=re.ASCII)
        return f"/{spelled or '()'}/"

    def matching(self, pattern: str) -> tuple[str, bool]:
        """All that the pattern matches, and whether nothing else: an assertion inside it is left out."""
        left_out: list[str] = []
        return f"/{self._anchored(_nested(iter(parts(pattern))), left_out)}/", not left_out

    def _anchored(self, group: list[_Item], left_out: list[str]) -> str:
        """A pattern matches anywhere in a string, unless it is tied to an end."""
        branches = []
        for items in _branches(group):
            if len(items) == 1 and isinstance(only := items[0], tuple) and only[0] not in _LOOKAROUND:
                branches.append(self._anchored(_plain_group(only), left_out))
                continue
            starts, ends = items[:1] == ["^"], items[-1:] == ["$"]
            before, after = ("" if is_tied else f"{self._one_of(_ANY)}*" for is_tied in (starts, ends))
            branches.append(before + self._sequence(items[starts : len(items) - ends], left_out) + after)
        return f"({'|'.join(branches)})"

    def _sequence(self, items: list[_Item], left_out: list[str]) -> str:
        written = []
        for item in items:
            if item in ("^", "$", r"\b", r"\B") or (isinstance(item, tuple) and item[0] in _LOOKAROUND):
                left_out.append(item[0])
                written.append("()")
            elif isinstance(item, tuple):
                written.append(f"({self._sequence(_plain_group(item), left_out)})")
            elif re.match(r"\\[1-9k]|\(", item):
                raise Unenforceable
            else:
                written.append(item if item[0] in "|*+?{" else self._one_of(item))
        return "".join(written)

    def _only(self, character: str) -> str:
        plain = f"\\x{{{ord(character):x}}}"
        if not self.quote:
            return plain
        units = character.encode("utf-16-be", "surrogatepass").hex()
        options = [] if character < " " or character in (self.quote, "\\") else [plain]
        options += [rf"\\{letter}" for escaped, letter in self.short_escapes if escaped == character]
        if ord(character) not in _NEVER_ESCAPED:
            options.append(
                "".join(r"\\u" + "".join(map(_digits, unit)) for unit in re.findall("....", units))
            )
        return f"({'|'.join(options)})"

    def _one_of(self, atom: str) -> str:
        return _spelled(self, atom)


JSON = Spelling('"', (*_CONTROLS, ("/", r"\/")))
PYTHON = {quote: Spelling(quote, (*_CONTROLS, ("'", "'"))) for quote in "\"'"}
RAW = Spelling()

_Item = str | tuple[str, "list[_Item]"]  # a part of a pattern, or a group with its opening bracket


def _nested(pending: Iterator[str]) -> list[_Item]:
    items: list[_Item] = []
    for part in itertools.takewhile(lambda part: part != ")", pending):
        items.append((part, _nested(pending)) if part[0] == "(" and part[-1] != ")" else part)
    return items


def _branches(items: list[_Item]) -> list[list[_Item]]:
    cuts = [-1, *(at for at, item in enumerate(items) if item == "|"), len(items)]
    return [items[start + 1 : end] for start, end in itertools.pairwise(cuts)]


def _plain_group(group: tuple[str, list[_Item]]) -> list[_Item]:
    if re.fullmatch(r"\(\?[a-z-]+:", group[0]):  # It has flags.
        raise Unenforceable
    return group[1]


@functools.lru_cache(maxsize=1024)
def _spelled(spelling: Spelling, atom: str) -> str:
    """Every way to write one character that `atom` matches."""
    if len(atom) == 1 and atom != ".":
        return spelling._only(atom)
    plain = f"[{_in_rust(atom)}]"
    if not spelling.quote:
        return plain
    if atom == _ANY:
        units, takes_pairs = f"([0-9a-ce-fA-CE-F]{_HEX}|[dD][0-7]){_HEX}{{2}}", True
        short = [letter for _, letter in spelling.short_escapes]
    else:
        stop_if_cancelled()
        matches = validator_for({"pattern": f"^{atom}$"}).is_valid
        planes = _BASIC_PLANE if _REACHES_PAST_ASCII.search(atom) else [range(128)]
        units = _any_of(
            f"{code:04x}"
            for plane in planes
            for code in plane
            if code not in _NEVER_ESCAPED and matches(chr(code))
        )
        takes_pairs = matches("\U0001f600") and matches("\U00020000")
        short = [letter for escaped, letter in spelling.short_escapes if matches(escaped)]
    options = [rf"[{plain}&&[^{spelling.quote}\\\x00-\x1f]]", *(rf"\\{letter}" for letter in short)]
    return f"({'|'.join(options + [rf'{chr(92) * 2}u{units}'] * bool(units) + [_PAIR] * takes_pairs)})"


def _in_rust(atom: str) -> str:
    """The inside of a class, for llguidance's regular expressions."""
    if atom == ".":
        return r"^\n\r\x{2028}\x{2029}"
    opening, listed = members(atom if atom[0] == "[" else f"[{atom}]")
    renamed = {"[": r"\[", "&": r"\&", "~": r"\~", "^": r"\^", r"\b": r"\x08", r"\0": r"\x00"}
    return regex_to_lark(opening[1:] + "".join(renamed.get(member, member) for member in listed), "dw")


def _any_of(codes: Iterable[str]) -> str:
    """A pattern for sorted hexadecimal numbers of one length. Digits with the same sequels share a class."""
    leads: dict[str, str] = {}
    for digit, group in itertools.groupby(codes, lambda code: code[:1]):
        if digit:
            rest = _any_of(code[1:] for code in group)
            leads[rest] = leads.get(rest, "") + digit
    return f"({'|'.join(_digits(digits) + rest for rest, digits in leads.items())})" if leads else ""


def _digits(digits: str) -> str:
    return f"[{''.join(dict.fromkeys(digits + digits.upper()))}]"
