"""How each model family writes a call. The parser, the grammars and recognition all read this table."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

_SLOT = re.compile(r"\$(name|id|index|object|json|keywords|fields|parameters|key|is_string|value)")
# Models vary the whitespace around tags, so the parser matches the pieces between these points.
_JOINT = re.compile(r"(?<=[>\]])|(?<![a-z])(?=<)|\n")
_ARGUMENT_SLOTS = {"object", "json", "keywords", "fields", "parameters"}


def pieces(pattern: str) -> list[tuple[str, str]]:
    """A pattern as pairs of literal text and the slot after it. The last slot is empty."""
    parts = _SLOT.split(pattern)
    return list(zip(parts[::2], [*parts[1::2], ""], strict=True))


def markers(literal: str) -> list[str]:
    """The parts of literal text that the parser insists on."""
    return [marker for part in _JOINT.split(literal) if (marker := part.strip())]


@dataclass(frozen=True)
class Syntax:
    """One way to write calls: `open`, then each `call` with `separator` between, then `close`.

    `call` holds `$name` (and perhaps `$id` or `$index`), and one slot for the arguments:

    - `$json`: a JSON object.
    - `$keywords`: `(key="value", n=1)`, with Python literals.
    - `$fields`: `{key:value}`, with bare keys, and raw strings between two `quote`s.
    - `$parameters`: `parameter` once for each, with `$key`, `$value` and perhaps `$is_string`.
    - `$object`: a JSON object that holds both "name" and `arguments_key`, in place of `$name`.

    Whitespace is written as given here, and read loosely.
    """

    call: str
    open: str = ""
    separator: str | None = ""  # None: a reply holds one call at most
    close: str = ""
    parameter: str = ""
    arguments_key: str = "arguments"
    quote: str = '"'

    def __post_init__(self) -> None:
        slots = [slot for _, slot in pieces(self.call)]
        if sum(slot in _ARGUMENT_SLOTS for slot in slots) != 1 or ("name" in slots) == ("object" in slots):
            raise ValueError(f"a call needs $object, or $name and one slot for arguments: {self.call!r}")
        if "parameters" in slots:
            inner = pieces(self.parameter)
            if not (
                [slot for _, slot in inner if slot != "is_string"] == ["key", "value", ""]
                and all(markers(literal) for literal, _ in inner)
                and markers(pieces(self.call)[-1][0])
            ):
                raise ValueError("$parameters needs a marker after it, and around $key and $value")
        if not self.quote or not self.opener:
            raise ValueError(f"a syntax needs a quote, and a marker to start with: {self.call!r}")

    @property
    def notation(self) -> str:
        """The slot that holds the arguments."""
        return next(slot for _, slot in pieces(self.call) if slot in _ARGUMENT_SLOTS)

    @property
    def opener(self) -> str:
        """The marker that ends prose."""
        literal, slot = pieces(self.open + self.call)[0]
        return next(iter(markers(literal)), "{" if slot == "object" else "")

    @property
    def is_bare(self) -> bool:
        """Whether only its shape tells a call from prose."""
        return self.opener in ("{", "[")


@dataclass(frozen=True)
class Dialect:
    """A family's syntaxes, all of which are read and the first of which is written."""

    name: str
    syntaxes: tuple[Syntax, ...]
    reasoning: tuple[str, str] = ("<think>", "</think>")
    # Set where a reply is a series of Harmony messages, each with a header: this one starts the answer.
    answer_header: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "syntaxes", tuple(self.syntaxes))
        if not all(self.reasoning):
            raise ValueError("reasoning markers cannot be empty")

    def preferring(self, syntax: Syntax) -> Dialect:
        return replace(self, syntaxes=(syntax, *(other for other in self.syntaxes if other != syntax)))


def _invoke(wrapper: str, prefix: str = "", attribute: str = "") -> Syntax:
    return Syntax(
        open=f"<{wrapper}>\n",
        call=f'<{prefix}invoke name="$name">\n$parameters</{prefix}invoke>\n',
        parameter=f'<{prefix}parameter name="$key"{attribute}>$value</{prefix}parameter>\n',
        close=f"</{wrapper}>",
    )


def _pythonic(before: str = "", after: str = "", quote: str = '"') -> Syntax:
    return Syntax("$name$keywords", open=f"{before}[", separator=", ", close=f"]{after}", quote=quote)


def _deepseek(call: str, separator: str) -> Syntax:
    return Syntax(
        open="<｜tool▁calls▁begin｜>",
        call=f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>",
        separator=separator,
        close="<｜tool▁calls▁end｜>",
    )


_TYPED = ' string="$is_string"'
_TABLE = (
    Dialect("hermes", (Syntax("<tool_call>\n$object\n</tool_call>", separator="\n"),)),
    Dialect("smollm2", (Syntax("$object", open="<tool_call>[", separator=", ", close="]</tool_call>"),)),
    Dialect(
        "llama3",
        (
            Syntax("$object", separator="; ", arguments_key="parameters"),
            Syntax("$object", open="<|python_tag|>", separator="; ", arguments_key="parameters"),
            Syntax("<|python_tag|>$name.call$keywords", separator=None),
        ),
    ),
    Dialect(
        "mistral",
        (
            Syntax("[TOOL_CALLS]$name[ARGS]$json"),
            Syntax("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$json"),
            Syntax("$object", open="[TOOL_CALLS][", separator=", ", close="]"),
        ),
        reasoning=("[THINK]", "[/THINK]"),
    ),
    Dialect(
        "qwen3_xml",
        (
            Syntax(
                "<tool_call>\n<function=$name>\n$parameters</function>\n</tool_call>",
                parameter="<parameter=$key>\n$value\n</parameter>\n",
                separator="\n",
            ),
        ),
    ),
    Dialect(
        "pythonic",
        (
            _pythonic(),
            _pythonic("<|python_start|>", "<|python_end|>"),
            _pythonic("<|tool_call_start|>", "<|tool_call_end|>"),
            _pythonic("<|tool_call_start|>", "<|tool_call_end|>", quote="'"),
        ),
    ),
    Dialect(
        "deepseek",
        (
            _deepseek("$name<｜tool▁sep｜>$json", ""),
            _deepseek("function<｜tool▁sep｜>$name\n```json\n$json\n```", "\n"),
        ),
    ),
    Dialect(
        "harmony",
        (
            Syntax(
                "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$json", separator=None
            ),
            Syntax(" to=functions.$name<|channel|>commentary json<|message|>$json", separator=None),
            Syntax(
                " to=functions.$name<|channel|>commentary <|constrain|> json<|message|>$json", separator=None
            ),
        ),
        reasoning=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        answer_header="<|channel|>final<|message|>",
    ),
    Dialect(
        "glm",
        (
            Syntax(
                "<tool_call>$name$parameters</tool_call>",
                parameter="<arg_key>$key</arg_key><arg_value>$value</arg_value>",
            ),
            Syntax(
                "<tool_call>$name\n$parameters</tool_call>",
                parameter="<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",
                separator="\n",
            ),
        ),
    ),
    Dialect(
        "kimi_k2",
        (
            Syntax(
                open="<|tool_calls_section_begin|>",
                call="<|tool_call_begin|>functions.$name:$index"
                "<|tool_call_argument_begin|>$json<|tool_call_end|>",
                close="<|tool_calls_section_end|>",
            ),
        ),
    ),
    Dialect(
        "gemma",
        (
            Syntax("<|tool_call>call:$name$fields<tool_call|>", quote='<|"|>'),
            Syntax("<start_function_call>call:$name$fields<end_function_call>", quote="<escape>"),
        ),
        reasoning=("<|channel>thought", "<channel|>"),
    ),
    Dialect(
        "invoke_xml",
        (
            _invoke("function_calls"),
            _invoke("minimax:tool_call"),
            _invoke("｜DSML｜function_calls", "｜DSML｜", _TYPED),
            _invoke("｜DSML｜tool_calls", "｜DSML｜", _TYPED),
            _invoke("｜DSML｜ calls", "｜DSML｜ ", _TYPED),
        ),
    ),
)
DIALECTS: dict[str, Dialect] = {dialect.name: dialect for dialect in _TABLE}
FALLBACK = DIALECTS["smollm2"]  # for a model with no known way to call tools


def find_dialect(dialect: str | Dialect) -> Dialect:
    if isinstance(dialect, Dialect):
        return dialect
    if dialect not in DIALECTS:
        raise ValueError(f"unknown dialect {dialect!r}; choose one of {', '.join(DIALECTS)}")
    return DIALECTS[dialect]
