"""An agent in a terminal.

The event loop runs only during a turn. So Ctrl-C cancels the turn, and between turns it reaches the editor.
"""

from __future__ import annotations

import asyncio
import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

from apollia_core.cli.display import Display, describe
from apollia_core.cli.user_code import load_agent, load_tools
from apollia_core.errors import IncompleteOutput
from apollia_core.harness import AgentSession, Conversation, McpServer, react
from apollia_core.harness.events import Event, StepStarted
from apollia_core.harness.loop.react import DEFAULT_TEMPERATURE
from apollia_core.harness.toolbox import ToolSource
from apollia_core.llm.content import image_from_path, text
from apollia_core.llm.schema import output_schema
from apollia_core.models import DEFAULT_CHAT_MODEL, resolve
from apollia_core.runtime import Runtime
from apollia_core.types import JsonSchema, ToolCall


@dataclass(frozen=True, slots=True)
class Settings:
    model: str | None
    projector: Path | None
    lora: Path | None
    system: str
    images: tuple[Path, ...]
    session: Path | None
    thinking: bool | None
    schema: str | None
    show_prompt: bool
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
    if agent and (settings.images or settings.session or settings.schema or settings.thinking is not None):
        raise ValueError(
            "an --agent has its own settings: leave out --image, --session, --schema and --think"
        )
    images = list(map(image_from_path, settings.images))
    schema = _read_schema(settings.schema) if settings.schema else None
    history = (
        Conversation.load(settings.session)
        if settings.session and settings.session.exists()
        else Conversation()
    )
    model = settings.model or (None if settings.config else DEFAULT_CHAT_MODEL)
    runtime = Runtime(
        resolve(model, progress=True) if model else None,
        config=settings.config,
        default_backend=settings.backend or ("local" if model else None),
        context_length=settings.context_length,
        threads=settings.threads,
        projector=settings.projector,
        lora=settings.lora,
    )
    with asyncio.Runner() as loop:
        try:
            loop.run(runtime.__aenter__())
            yield Session(
                settings, runtime, loop, tools, agent, images=images, schema=schema, history=history
            )
        finally:
            loop.run(runtime.aclose())


def _read_schema(given: str) -> JsonSchema:
    try:
        schema = json.loads(
            given if given.lstrip().startswith("{") else Path(given).expanduser().read_bytes()
        )
    except json.JSONDecodeError as error:
        raise ValueError(f"--schema is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError("--schema must be a JSON object")
    return output_schema(schema).json_schema


class Session:
    def __init__(
        self,
        settings: Settings,
        runtime: Runtime,
        loop: asyncio.Runner,
        tools: list[ToolSource],
        agent: type | None,
        *,
        images: list[dict[str, Any]],
        schema: JsonSchema | None,
        history: Conversation,
    ) -> None:
        self._settings = settings
        self._loop = loop
        self._images, self._schema, self._history = images, schema, history
        self.display = Display(shows_text=schema is None)
        display = partial(_with_prompts, runtime, self.display) if settings.show_prompt else self.display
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
        self.display.begin_turn()
        try:
            reply = self._loop.run(self._agent.send(message) if self._agent else self._react(message))
            if self._schema is not None:  # Only the value that fits, so that it can be piped.
                self.display.result(json.dumps(reply, ensure_ascii=False))
            elif reply is not None and not self.display.streamed:
                self._ctx.events.emit_token(str(reply))
        except IncompleteOutput as error:
            if (
                self._schema is not None
                or error.response.usage.completion_tokens != self._settings.max_tokens
            ):
                raise
            self.display.note("Stopped at --max-tokens.", "yellow")
        finally:
            self.display.end_turn()
            if self._settings.session:
                self._history.save(self._settings.session)

    def attach(self, image: Path) -> None:
        self._require_no_agent()
        self._images.append(image_from_path(image))

    def save(self, file: Path) -> None:
        self._require_no_agent()
        if file.exists():
            Conversation.load(file)  # Only a conversation is overwritten.
        self._history.save(file)

    def load(self, file: Path) -> int:
        self._require_no_agent()
        self._history = Conversation.load(file)
        return len(self._history.messages)

    def clear(self) -> None:
        self._history, self._images = Conversation(), []
        if self._agent:
            self._agent.history.clear()

    def tool_lines(self) -> list[str]:
        tools = self._loop.run(self._ctx.tools.select(None if self._agent else self._tools)).tools
        return [f"{name}: {' '.join(tool.spec.description.split())}" for name, tool in tools.items()]

    def _require_no_agent(self) -> None:
        if self._agent:
            raise ValueError("an --agent keeps its own history, of text alone")

    async def _react(self, message: str) -> Any:
        images, self._images = self._images, []
        settings, schema = self._settings, cast(Any, self._schema)
        return await react(
            self._ctx,
            settings.system,
            [*images, text(message)] if images else message,
            schema=schema,
            thinking=settings.thinking,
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
            self.display.note(f"{call.name} needs approval, and the input is not a terminal.", "yellow")
            return False
        self.display.note(f"Run {describe(call)}? [y/N]", "bold yellow")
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


def _with_prompts(runtime: Runtime, display: Display, event: Event) -> None:
    if isinstance(event, StepStarted):
        prompt = runtime.blocking.preview(event.messages, **event.options)
        display.note(f"Prompt of step {event.step}, {len(prompt.tokens):,} tokens:", "yellow")
        display.note(prompt.text)
    display(event)
