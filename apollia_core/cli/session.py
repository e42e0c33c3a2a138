"""An agent in a terminal.

The event loop runs only during a turn. So Ctrl-C cancels the turn, and between turns it reaches `input`.
"""

from __future__ import annotations

import asyncio
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from apollia_core.cli.display import Display, describe
from apollia_core.cli.user_code import load_agent, load_tools
from apollia_core.errors import IncompleteOutput
from apollia_core.harness import AgentSession, Conversation, McpServer, react
from apollia_core.harness.loop.react import DEFAULT_TEMPERATURE
from apollia_core.harness.toolbox import ToolSource
from apollia_core.models import DEFAULT_CHAT_MODEL, resolve
from apollia_core.runtime import Runtime
from apollia_core.types import ToolCall

_HELP = "/tools lists the tools, /clear starts again. Ctrl-C stops a turn; Ctrl-D or /exit leaves."


@dataclass(frozen=True, slots=True)
class Settings:
    model: str | None
    system: str
    tools: tuple[Path, ...]
    mcp: tuple[Path, ...]
    memory: Path | None
    agent: Path | None
    config: Path | None
    backend: str | None
    temperature: float | None
    seed: int | None
    max_tokens: int | None
    max_steps: int
    context_length: int | None
    threads: int | None


@contextmanager
def open_session(settings: Settings) -> Iterator[Session]:
    # The user's files come first: a mistake in one should not wait for a download.
    tools: list[ToolSource] = [tool for path in settings.tools for tool in load_tools(path)]
    tools += [server for path in settings.mcp for server in McpServer.load(path)]
    agent = load_agent(settings.agent) if settings.agent else None
    model = settings.model or (None if settings.config else DEFAULT_CHAT_MODEL)
    runtime = Runtime(
        resolve(model, progress=True) if model else None,
        config=settings.config,
        default_backend=settings.backend or ("local" if model else None),
        context_length=settings.context_length,
        threads=settings.threads,
    )
    with asyncio.Runner() as loop:
        try:
            loop.run(runtime.__aenter__())
            yield Session(settings, runtime, loop, tools, agent)
        finally:
            loop.run(runtime.aclose())


class Session:
    def __init__(
        self,
        settings: Settings,
        runtime: Runtime,
        loop: asyncio.Runner,
        tools: list[ToolSource],
        agent: type | None,
    ) -> None:
        self._settings = settings
        self._loop = loop
        self._display = display = Display()
        self._history = Conversation()
        self._agent = None
        self._tools = tools
        if agent:
            self._agent = AgentSession(runtime, agent, tools=tools, memory=settings.memory, on_event=display)
            self._ctx = self._agent.ctx
        else:
            self._ctx = runtime.context(tools=tools, memory=settings.memory, on_event=display)
            if self._ctx.memory is not None:
                self._tools = [*tools, *self._ctx.memory.tools()]
        loop.run(self._ctx.__aenter__())

    def answer(self, message: str) -> None:
        self._display.begin_turn()
        try:
            reply = self._loop.run(self._agent.send(message) if self._agent else self._react(message))
            if reply is not None and not self._display.streamed:
                self._ctx.events.emit_token(str(reply))
        except IncompleteOutput as error:
            if error.response.usage.completion_tokens != self._settings.max_tokens:
                raise
            self._display.note("Stopped at --max-tokens.", "yellow")
        finally:
            self._display.end_turn()

    def chat(self) -> None:
        interactive = sys.stdin.isatty()
        if interactive:
            with suppress(ImportError):
                import readline  # noqa: F401  Importing it gives `input` editing and history.
            self._display.note(_HELP)
        while True:
            try:
                line = input("\n> " if interactive else "").strip()
                if line in ("/exit", "/quit"):
                    return
                self._handle(line)
            except KeyboardInterrupt:
                self._display.note("\nInterrupted. Ctrl-D leaves.", "yellow")
            except EOFError:
                if interactive:
                    print()
                return

    def _handle(self, line: str) -> None:
        if line == "/help":
            self._display.note(_HELP)
        elif line == "/tools":
            tools = self._loop.run(self._ctx.tools.select(None if self._agent else self._tools)).tools
            for name, tool in tools.items():
                self._display.note(f"{name}: {' '.join(tool.spec.description.split())}", crop=True)
            if not tools:
                self._display.note("No tools. Add some with --tools, --mcp or --memory.")
        elif line == "/clear":
            self._history = Conversation()
            if self._agent:
                self._agent.history.clear()
            self._display.note("The conversation starts again.")
        elif line:
            try:
                self.answer(line)
            except BrokenPipeError:
                raise
            except Exception as error:  # One failed turn does not end the conversation.
                self._display.note(f"{type(error).__name__}: {error}", "red")

    async def _react(self, message: str) -> str:
        settings = self._settings
        return await react(
            self._ctx,
            settings.system,
            message,
            tools=self._tools,
            history=self._history,
            approve=self._approve,
            max_steps=settings.max_steps,
            temperature=DEFAULT_TEMPERATURE if settings.temperature is None else settings.temperature,
            seed=settings.seed,
            max_tokens=settings.max_tokens,
        )

    async def _approve(self, call: ToolCall) -> bool:
        if not sys.stdin.isatty():
            self._display.note(f"{call.name} needs approval, and the input is not a terminal.", "yellow")
            return False
        self._display.note(f"Run {describe(call)}? [y/N]", "bold yellow")
        # The loop's handler would leave `input` waiting; take the Ctrl-C here and then pass it on.
        loop_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            return input().strip().lower() in ("y", "yes")
        except EOFError:
            return False
        except KeyboardInterrupt:
            pass
        finally:
            signal.signal(signal.SIGINT, loop_handler)
        signal.raise_signal(signal.SIGINT)
        return await asyncio.Future[bool]()  # Waits for the cancellation.
