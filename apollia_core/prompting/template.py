"""Renders a model's chat template. A GGUF file is untrusted, so this is a sandbox with limits.

Jinja's own sandbox stops access to Python's insides. On top of it, every loop, call and filter
checks a deadline, and whatever can make a value larger checks its size.
"""

from __future__ import annotations

import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

_BASE_SECONDS = 0.5  # of this thread's CPU time
_SECONDS_PER_MESSAGE = 0.002
_BASE_SIZE = 1 << 20  # characters or items, beyond a multiple of the input
_MAX_WIDTH = 1000
_PADDING = {
    "center",
    "ljust",
    "rjust",
    "zfill",
    "expandtabs",
    "indent",
    "batch",
    "slice",
    "to_bytes",
    "round",
}
_REPEATING = {"replace", "join", "translate", "indent", "wordwrap", "format", "format_map", "expandtabs"}
_WIDE_FORMAT = re.compile(r"%[^a-zA-Z%]*(\d{4}|\*)|%\([^)]*\)[^a-zA-Z%]*\d{4}|:[^{}]*(\d{4}[^{}]*\}|\{\w*\})")
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class ChatTemplateError(ValueError):
    """The template is broken, passed a limit, or refused the messages."""

    @property
    def is_past_limit(self) -> bool:
        return isinstance(self.__cause__, _PastLimit)


class _PastLimit(TemplateError):
    pass


@dataclass(slots=True)
class _Limits:
    deadline: float
    size: int


_limits: ContextVar[_Limits] = ContextVar("limits")


def weight(value: Any, limit: int) -> int:
    """About how many characters `value` takes when written out. Counting stops past `limit`."""
    total, pending = 0, [value]
    while pending and total <= limit:
        item = pending.pop()
        if isinstance(item, str | bytes):
            total += len(item)
        elif isinstance(item, dict):
            total += 4 * len(item)
            pending += [*item, *item.values()]
        elif isinstance(item, list | tuple):
            total += 4 * len(item)
            pending += item
        elif isinstance(item, Namespace):
            pending.append(item._Namespace__attrs)
    return total


def _check(size: int = 0) -> None:
    limits = _limits.get()
    if size > limits.size:
        raise _PastLimit(f"it builds a value of more than {limits.size} characters")
    if time.thread_time() > limits.deadline:
        raise _PastLimit("it runs for too long")


def _size(value: Any) -> int:
    return len(value) if isinstance(value, str) else weight(value, _limits.get().size)


def _sized(value: Any) -> Any:
    _check(_size(value))
    return value


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check()
        yield item


def _check_growth(name: str, arguments: list[Any]) -> None:
    """Refuse, before it runs, a method or filter whose result can dwarf its arguments."""
    width = max((abs(value) for value in arguments if isinstance(value, int)), default=0)
    if (name in _PADDING or name == "tojson") and width > _MAX_WIDTH:
        raise _PastLimit(f"it pads to a width of more than {_MAX_WIDTH}")
    if name.startswith("format") and _WIDE_FORMAT.search(str(arguments[0])):
        raise _PastLimit(f"it pads to a width of more than {_MAX_WIDTH}")
    if name in _REPEATING and arguments:
        text = str(arguments[0]) if name != "join" else ""
        if name == "join":
            *_, items = sorted(arguments, key=lambda value: isinstance(value, list))
            _check(len(items) * sum(_size(value) for value in arguments if value is not items))
        elif name == "replace":
            _check(text.count(str(arguments[1])) * _size(arguments[2]))
        else:
            places = len(text) if name in ("translate", "wordwrap") else sum(map(text.count, "\n\t{%"))
            _check(places * max(width, _size(arguments[1:])))


def _limited(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = hasattr(function, "jinja_pass_arg")

    @functools.wraps(function)
    def limited(*arguments: Any, **options: Any) -> Any:
        if name == "join":
            arguments = (*arguments[:skipped], list(arguments[skipped]), *arguments[skipped + 1 :])
        _check_growth(name, [*arguments[skipped:], *options.values()])
        result = function(*arguments, **options)
        if isinstance(result, Iterator):
            return _timed(result)
        _check(len(result) if isinstance(result, str) else 0)
        return result

    return limited


def _join(parts: Iterable[str]) -> str:
    kept, size = [], 0
    for part in parts:
        kept.append(part)
        size += len(part)
        if size > _limits.get().size:
            _check(size)
    return "".join(kept)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on.
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, default=list, **options)
    return _join(encoder.iterencode(value)) if options else encoder.encode(value)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_join)

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=["jinja2.ext.loopcontrols"]
        )
        self.filters |= {"tojson": _to_json, "from_json": json.loads}
        del self.filters["urlize"], self.filters["pprint"], self.globals["lipsum"]
        self.filters = {name: _limited(name, function) for name, function in self.filters.items()}
        self.filters |= {"_sized": _sized, "_timed": _timed}
        self.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda form: f"{datetime.now():{form[:99]}}",
        }

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int) and operator in ("*", "**"):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_WIDTH:
                raise _PastLimit("it computes too large a number")
        elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
            _check(_size(right) * left if isinstance(left, int) else _size(left) * right)
        elif operator == "%" and isinstance(left, str | bytes):
            _check_growth("format", [left, right])
        return _sized(super().call_binop(context, operator, left, right))

    def call(__self, __context: Context, __obj: Any, *args: Any, **kwargs: Any) -> Any:
        method = getattr(__obj, "__wrapped__", __obj)
        if isinstance(owner := getattr(method, "__self__", None), str | bytes | int):
            if method.__name__ == "join":
                args = tuple(map(list, args))
            given = [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
            _check_growth(method.__name__, [owner, *args, *given])
        return _sized(super().call(__context, __obj, *args, **kwargs))


class _AddChecks(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "_timed")
        elif isinstance(node, nodes.Concat | nodes.List | nodes.Dict) or (
            isinstance(node, nodes.Tuple) and node.ctx == "load"
        ):
            return _filtered(node, "_sized")
        return node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


_sandbox = _Sandbox()


class ChatTemplate:
    """A compiled template, with the settings that transformers gives it."""

    def __init__(self, source: str, *, bos_token: str = "", eos_token: str = "") -> None:
        self.source = source
        self._tokens = {"bos_token": bos_token, "eos_token": eos_token}
        # `generation` blocks only mark spans for training.
        source = _GENERATION_TAG.sub(
            lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source
        )
        _limits.set(_Limits(time.thread_time() + 10 * _BASE_SECONDS, _BASE_SIZE))
        try:
            tree = _AddChecks().visit(_sandbox.parse(source))
            self._template = _sandbox.from_string(tree.set_environment(_sandbox))
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise ChatTemplateError(f"the model's chat template does not compile: {error}") from error
        try:
            self.render([{"role": "user", "content": "Hello."}], add_generation_prompt=True)
        except ChatTemplateError as error:
            if error.is_past_limit:  # It would run away on every request.
                raise

    def render(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        size = weight([messages, variables], 1 << 40)
        seconds = _BASE_SECONDS + _SECONDS_PER_MESSAGE * (len(messages) + size / 1000)
        _limits.set(_Limits(time.thread_time() + seconds, _BASE_SIZE + 16 * size))
        try:
            return self._template.render(messages=messages, **self._tokens, **variables)
        except Exception as error:  # A template is a program, and can raise anything.
            raise ChatTemplateError(f"the model's chat template failed: {error}") from error
