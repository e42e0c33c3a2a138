"""The `chat` command's line editor and commands."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from apollia_core.cli.session import Session
from apollia_core.machine import cache_root

_COMMAND = re.compile(r"/([A-Za-z?]+)(?:[ \t]+(.*))?")  # A message may start with a path, such as /etc/hosts.
_QUOTES = '"""'
_HELP = """/image FILE  attach an image to the next message
/save FILE   save the conversation; /load FILE resumes one
/tools       list the tools
/clear       start again
/bye         leave, as Ctrl-D does. Ctrl-C stops a turn.
For several lines, paste them, press Alt-Enter, or put them between \"\"\" and \"\"\"."""


class Chat:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._note = session.display.note
        self._read_line: Callable[[str], str] = _editor() if sys.stdin.isatty() else lambda _: input()

    def run(self) -> None:
        if sys.stdin.isatty():
            self._note("Type a message, or /help.")
        while True:
            try:
                self._handle(self._read())
            except KeyboardInterrupt:
                self._note("\nInterrupted. Ctrl-D leaves.", "yellow")
            except EOFError:
                return
            except BrokenPipeError:
                raise
            except Exception as error:  # One failed turn does not end the conversation.
                self._note(f"{type(error).__name__}: {error}", "red")

    def _read(self) -> str:
        text = self._read_line("\n> ").removeprefix("\ufeff").strip()
        while text.startswith(_QUOTES) and text.count(_QUOTES) == 1:
            text += "\n" + self._read_line("… ").rstrip()
        return text

    def _handle(self, text: str) -> None:
        session = self._session
        if not (command := _COMMAND.fullmatch(text)):
            is_quoted = len(text) >= 6 and text.startswith(_QUOTES) and text.endswith(_QUOTES)
            if text := text[3:-3].strip("\n") if is_quoted else text:
                session.answer(text)
            return
        file = Path(command[2].strip("'\" ")).expanduser() if command[2] else None
        match command[1].lower(), file:
            case "bye" | "exit" | "quit", None:
                raise EOFError
            case "help" | "?", _:
                self._note(_HELP)
            case "tools", None:
                for line in session.tool_lines() or ["No tools. Add some with --tools, --mcp or --memory."]:
                    self._note(line, crop=True)
            case "clear", None:
                session.clear()
                self._note("The conversation starts again.")
            case "image", Path() as file:
                session.attach(file)
                self._note("It goes with your next message.")
            case "save", Path() as file:
                session.save(file)
                self._note(f"Saved to {file}.")
            case "load", Path() as file:
                self._note(f"Resumed, with {session.load(file)} messages.")
            case name, _:
                self._note(
                    f"/{name} is not a command, or not in this form. Nothing was sent.\n{_HELP}", "yellow"
                )


def _editor() -> Callable[[str], str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import FileHistory, History, InMemoryHistory
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

    keys = KeyBindings()

    @keys.add("enter")
    @keys.add("c-j")
    def send(event: KeyPressEvent) -> None:
        if event.key_processor.input_queue:  # More is waiting: a paste that the terminal did not mark.
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    history: History = InMemoryHistory()
    with suppress(OSError):
        cache_root().mkdir(parents=True, exist_ok=True)
        (file := cache_root() / "chat-history").touch(mode=0o600)
        history = FileHistory(file)
    return PromptSession[str](
        history=history, key_bindings=keys, multiline=True, prompt_continuation="  "
    ).prompt
