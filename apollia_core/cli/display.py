"""Shows an agent's events: the reply on standard output, and the work behind it on standard error."""

from __future__ import annotations

import json
import sys
import time

from rich.console import Console
from rich.text import Text

from apollia_core.cli.escaping import printable
from apollia_core.harness import events
from apollia_core.types import ToolCall, Usage

_RESULT_LINES = 6


class Display:
    def __init__(self, *, shows_text: bool = True) -> None:
        self._text_kind = "reply" if shows_text else "draft"
        self._console = Console(stderr=True)
        self._open_line: str | None = None  # the kind of text that the cursor is in the middle of
        self.begin_turn()

    def begin_turn(self) -> None:
        self.streamed = False
        self._usage = Usage(cost_usd=0.0)
        self._first_piece: float | None = None
        self._timed_tokens = 0
        self._timed_seconds = 0.0

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.Token(text):
                self.streamed = True
                self._piece(self._text_kind, text)
            case events.Thought(text):
                self._piece("thought", text)
            case events.StepFinished(_, response):
                self._usage += response.usage
                # Timed from the first piece, so that reading the prompt does not count as writing.
                if self._first_piece is not None:
                    self._timed_tokens += response.usage.completion_tokens - 1
                    self._timed_seconds += time.perf_counter() - self._first_piece
                self._first_piece = None
            case events.ToolCalled(_, call):
                self.note(f"→ {describe(call)}", "cyan", crop=True)
            case events.ToolReturned(_, call, content, is_error, seconds):
                lines = content.split("\n")
                hidden = len(lines) - _RESULT_LINES
                if hidden > 1:  # The end matters too: an error's message, or an offloaded file's path.
                    lines[_RESULT_LINES - 1 : -1] = [f"… {hidden} more lines"]
                heading = f"{'✗' if is_error else '←'} {call.name} ({seconds:.1f} s)"
                self.note("\n  ".join([heading, *lines]), "red" if is_error else "dim", crop=True)
            case events.ActionParseError():
                self.note("✗ the model wrote a call that could not be read", "red")
            case events.Compacted(_, messages):
                self.note(f"Summarised {messages} older messages.")

    def result(self, text: str) -> None:
        self._piece("reply", text)

    def end_turn(self) -> None:
        self._end_line()
        usage = self._usage
        if usage.completion_tokens:
            parts = [f"{usage.completion_tokens:,} tokens"]
            if self._timed_tokens > 0:
                parts.append(f"{self._timed_tokens / self._timed_seconds:,.1f} tokens/s")
            parts.append(f"{usage.cached_tokens:,} of {usage.prompt_tokens:,} prompt tokens cached")
            if usage.cost_usd:
                parts.append(f"${usage.cost_usd:.4f}")
            self.note(" · ".join(parts))

    def note(self, text: str, style: str = "dim", *, crop: bool = False) -> None:
        self._end_line()
        cropped = crop and self._console.is_terminal
        shown = Text(printable(text), style)
        self._console.print(
            shown, soft_wrap=not cropped, no_wrap=True, overflow="ellipsis" if cropped else "ignore"
        )

    def _piece(self, kind: str, text: str) -> None:
        self._first_piece = self._first_piece or time.perf_counter()
        if self._open_line != kind:
            self._end_line()
        if kind == "reply":
            print(printable(text), end="", flush=True)
        else:
            self._console.print(Text(printable(text), "dim italic"), end="", soft_wrap=True)
        self._open_line = None if text.endswith("\n") else kind

    def _end_line(self) -> None:
        kind, self._open_line = self._open_line, None
        if kind:
            print(file=sys.stdout if kind == "reply" else sys.stderr, flush=True)


def describe(call: ToolCall) -> str:
    arguments = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in call.arguments.items())
    return f"{call.name}({', '.join(arguments)})"
