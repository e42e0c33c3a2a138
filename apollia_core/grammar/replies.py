"""The grammar of a whole reply in one dialect. It takes what the parser reads as a call that fits."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from apollia_core.grammar.lark import ANYTHING, Rules, text
from apollia_core.grammar.values import Json
from apollia_core.toolcalls.dialects import Dialect, Syntax, markers, pieces

_AFTER_THOUGHT = r"/\n{1,2}/?"
_SOME_WORDS = r"/\s*\w(?s:.*)/"
_FUNCTION = text('"function"')
_CALL_ID = r'/"[A-Za-z0-9_.:-]{0,48}"/'
_WORDS = {"id": "/[a-zA-Z0-9]{9}/", "index": "/[0-9]{1,4}/", "": ""}


@dataclass(frozen=True, slots=True)
class Shape:
    """What a reply may be made of."""

    dialect: Dialect
    syntaxes: tuple[Syntax, ...]
    unsayable: tuple[str, ...]
    call_required: bool
    parallel: bool
    reasoning_open: bool
    may_reason: bool
    is_exact: bool = False  # The answer has no whitespace of its own before it.

    @property
    def closing(self) -> bytes:
        """The markup after a call's last value, if the reply must end with it."""
        if self.parallel or len(self.syntaxes) != 1 or self.syntaxes[0].notation not in ("object", "json"):
            return b""
        (syntax,) = self.syntaxes
        return (syntax.call.partition(f"${syntax.notation}")[2] + syntax.close).strip().encode()


def reply_grammar(
    rules: Rules, shape: Shape, arguments: Mapping[Syntax, Mapping[str, str]], answer: str | None
) -> str:
    """Perhaps reasoning, and then calls, an `answer` or free prose. `arguments` has a rule for each tool."""
    header = shape.dialect.answer_header
    sections = [_Calls(rules, syntax, tools, shape) for syntax, tools in arguments.items() if tools]
    if answer is None and not shape.call_required:
        body, gap = _prose(rules, sections, shape.unsayable), ""
    else:
        options = [section.alone() for section in sections]
        spaced = rules.gap() if header and not shape.is_exact else ""
        options += [] if shape.call_required else [f"{text(header)} {spaced} {answer}"]
        body, gap = rules.either(options), "" if header else rules.gap()
    opener, closer = shape.dialect.reasoning
    thought = rules.until(f"{ANYTHING} {text(closer)}")
    after = f"{thought} {_AFTER_THOUGHT if rules.usual and not header else gap} {body}"
    gap = "" if shape.is_exact else gap  # What follows a thought, the parser drops.
    if shape.reasoning_open:
        return rules.grammar(after)
    if shape.may_reason:
        opening = rules.until(f"{'' if header else rules.gap()} {text(opener)}")
        return rules.grammar(f"{gap} {body} | {opening} {after}")
    return rules.grammar(f"{gap} {body}")


def _prose(rules: Rules, sections: Sequence[_Calls], unsayable: Collection[str]) -> str:
    if unsayable:
        return rules.terminal(f"{ANYTHING} & ~({ANYTHING} ({' | '.join(map(text, unsayable))}) {ANYTHING})")
    ends = rules.either([ANYTHING, *(end for section in sections for end in section.endings())])
    repeated = [section.after_prose() for section in sections if section.prose_can_follow]
    return f"{rules.either(repeated)}* {ends}" if repeated else ends


class _Calls:
    """One or more calls in one syntax."""

    def __init__(self, rules: Rules, syntax: Syntax, tools: Mapping[str, str], shape: Shape) -> None:
        self._rules, self._syntax = rules, syntax
        self._is_header = bool(shape.dialect.answer_header)
        # Only where the parser can tell that the calls have ended.
        is_delimited = bool(syntax.close or not syntax.open) and syntax.separator is not None
        self.prose_can_follow = shape.parallel and is_delimited and not syntax.is_bare
        pattern = syntax.call.replace("$keywords", "($keywords)")
        self._lead, self._named = (self._objects if syntax.notation == "object" else self._patterns)(
            pattern, tools
        )
        self._call = rules.either(map(" ".join, self._named))
        self._tail = self._markup(syntax.close, joined=True)
        if shape.parallel and syntax.separator is not None:
            further = f"{self._markup(syntax.separator + self._lead, joined=True)} {self._call}"
            self._tail = f"({further})* {self._tail}"

    def alone(self) -> str:
        return f"{self._markup(self._syntax.open + self._lead)} {self._call} {self._tail}"

    def after_prose(self) -> str:
        start, rest = self._triggered(self._syntax.open + self._lead)
        return f"{start} {rest} {self._call} {self._tail}"

    def endings(self) -> list[str]:
        """The ways to end a free reply with calls."""
        syntax, rules = self._syntax, self._rules
        if syntax.is_bare:  # Prose can start the same way, until it names a tool.
            head = rf"/\s*/ {self._markup(syntax.open + self._lead)}"
            return [
                f"{rules.until(f'{head} {name}')} {rest} {self._tail}" for name, rest in self._named if name
            ]
        endings = [] if self.prose_can_follow else [self.after_prose()]
        if syntax.open.endswith("["):  # An empty list is how these models decline. They then owe some words.
            endings.append(f"{' '.join(self._triggered(syntax.open + syntax.close))} {_SOME_WORDS}")
        return endings

    def _triggered(self, head: str) -> tuple[str, str]:
        opener = self._syntax.opener
        end = len(head) if self._is_header else head.index(opener) + len(opener)
        return self._rules.until(f"{ANYTHING} {text(head[:end])}"), self._markup(head[end:], joined=True)

    def _markup(self, literal: str, *, joined: bool = False) -> str:
        """The parser takes whitespace between markers, and before the first if that is `joined` to one."""
        if self._rules.usual or self._is_header or not literal:
            return text(literal)
        gap = self._rules.gap()
        parts = [f" {gap} ".join(map(text, markers(literal)))]
        is_spaced = bool(parts[0]) and literal[-1].isspace()
        return " ".join([gap * (joined or literal[0].isspace()), *parts, gap * is_spaced])

    def _patterns(self, pattern: str, tools: Mapping[str, str]) -> tuple[str, list[tuple[str, str]]]:
        """What comes before a name, and each name with what follows it."""
        lead, _, rest = pattern.partition("$name")
        named = []
        for name, arguments in tools.items():
            parts: list[str] = []
            for literal, slot in pieces(name + rest):
                gap = (
                    self._rules.gap() if slot in ("json", "parameters") and not literal[-1:].isspace() else ""
                )
                parts += [self._markup(literal, joined=parts[-1:] == [f" {arguments}"] and literal != ")")]
                parts += [f"{gap} {_WORDS.get(slot, arguments)}"]
            # One lexeme, or the name `a` could not be told from `a.b` before `.call(`.
            named.append((self._rules.terminal(parts[0]), " ".join(parts[1:])))
        return lead, named

    def _objects(self, pattern: str, tools: Mapping[str, str]) -> tuple[str, list[tuple[str, str]]]:
        rules, json = self._rules, Json(self._rules, {})
        lead, _, after = pattern.partition("$object")
        gap, comma = rules.gap(), f'{rules.gap()} "," {rules.gap(" ")}'

        def key(*names: str) -> str:
            spelled = " | ".join(
                text(f'"{name}"') for name in dict.fromkeys(names[: 1 if rules.usual else None])
            )
            return f'({spelled}) {gap} ":" {rules.gap(" ")}'

        # The parser passes over these, and some families write them.
        kind = "" if rules.usual else f"({key('type')} {_FUNCTION} {comma})?"
        id_ = "" if rules.usual or self._syntax.is_bare else f"({comma} {key('id')} {_CALL_ID})?"
        opening = rules.terminal(f'{gap if lead + self._syntax.open else ""} "{{" {gap} {kind} {key("name")}')
        arguments_key = key(self._syntax.arguments_key, "arguments", "parameters")
        closing = rules.rule(f'{id_} {gap} "}}" {self._markup(after, joined=True)}')
        named = []
        for tool, arguments in tools.items():
            name = json.name(tool)
            named.append((f"{opening} {name}", f"{comma} {arguments_key} {arguments} {closing}"))
            if not rules.usual:
                reversed_ = rules.terminal(
                    f'{gap if lead + self._syntax.open else ""} "{{" {gap} {arguments_key}'
                )
                named.append(("", f"{reversed_} {arguments} {comma} {key('name')} {name} {closing}"))
        return lead, named
