"""`@agent` and `@on_message`: an agent as a class, and the means to talk to one."""

from __future__ import annotations

import inspect
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

from apollia_core.harness.ctx import Ctx, agent_logger
from apollia_core.harness.toolbox import ToolSource
from apollia_core.types import Message

Class = TypeVar("Class", bound=type)
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])

_ARGUMENTS = ("message", "history", "ctx")


class ContextSource(Protocol):
    """A `Runtime`, which sits above this layer."""

    @property
    def context(self) -> Callable[..., Ctx]: ...


@dataclass(frozen=True, slots=True)
class Manifest:
    name: str
    version: str
    description: str
    secrets: tuple[str, ...]
    memory_namespace: str | None
    tools: tuple[ToolSource, ...]
    handler: str


def on_message(method: Handler) -> Handler:
    """Mark `async def (self, message, history, ctx) -> str`. It may leave out those that it does not use."""
    is_async = inspect.iscoroutinefunction(method)
    if not is_async:
        raise ValueError("@on_message needs an async method")
    names = list(inspect.signature(method).parameters)[1:]
    if not set(names) <= set(_ARGUMENTS) and len(names) != len(_ARGUMENTS):
        raise ValueError(f"an @on_message method takes (self, message, history, ctx), not {names}")
    vars(method)["handles_messages"] = True
    return method


def agent(
    name: str,
    version: str,
    description: str,
    secrets: Sequence[str] = (),
    memory_namespace: str | None = None,
    *,
    tools: Sequence[ToolSource] = (),
) -> Callable[[Class], Class]:
    """Declare a class as an agent. It needs one `@on_message` method, and a constructor with no arguments."""
    for option, value in (("name", name), ("version", version), ("description", description)):
        if not isinstance(value, str) or not value:
            raise ValueError(f"an agent's {option} must be a non-empty string, got {value!r}")
    if isinstance(secrets, str):
        raise ValueError("secrets must be a tuple of names, not one string")

    def declare(cls: Class) -> Class:
        handlers = [key for key, member in inspect.getmembers(cls) if hasattr(member, "handles_messages")]
        if len(handlers) != 1:
            raise ValueError(f"agent {name!r} needs exactly one @on_message method; it has {len(handlers)}")
        try:
            inspect.signature(cls).bind()
        except TypeError as error:
            raise ValueError(f"the constructor of agent {name!r} must need no arguments: {error}") from None
        declared: Any = cls
        declared.__apollia_manifest__ = Manifest(
            name, version, description, tuple(secrets), memory_namespace, tuple(tools), handlers[0]
        )
        return cls

    return declare


def manifest_of(candidate: object) -> Manifest | None:
    manifest = getattr(candidate, "__apollia_manifest__", None)
    return manifest if isinstance(manifest, Manifest) else None


class AgentSession:
    """A conversation with an `@agent` class or instance. Other keywords go to `runtime.context`."""

    def __init__(
        self,
        runtime: ContextSource,
        agent: object,
        *,
        history: Iterable[Message] = (),
        tools: Iterable[ToolSource] = (),
        memory: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        if (manifest := manifest_of(agent)) is None:
            raise ValueError(f"{agent!r} is not marked with @agent")
        if manifest.memory_namespace and memory is None:
            raise ValueError(f"agent {manifest.name!r} has a memory_namespace, so it needs a memory database")
        self.history = list(history)
        self._handler = getattr(agent() if isinstance(agent, type) else agent, manifest.handler)
        self.ctx = runtime.context(
            tools=[*manifest.tools, *tools],
            memory=memory,
            namespace=manifest.memory_namespace or manifest.name,
            secrets=manifest.secrets,
            **options,
        )
        self.ctx.logger = agent_logger(manifest.name)

    async def send(self, message: str) -> Any:
        """Return the agent's reply, and add both to `history`."""
        values = dict(zip(_ARGUMENTS, (message, list(self.history), self.ctx), strict=True))
        names = inspect.signature(self._handler).parameters.keys()
        if names <= values.keys():
            reply = await self._handler(**{name: values[name] for name in names})
        else:
            reply = await self._handler(*values.values())
        self.history += [
            {"role": "user", "content": message},
            {"role": "assistant", "content": "" if reply is None else str(reply)},
        ]
        return reply

    async def __aenter__(self) -> Self:
        await self.ctx.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.ctx.aclose()


async def run_agent(runtime: ContextSource, agent: object, message: str, **options: Any) -> Any:
    """Send one message to an `@agent` class, and return its reply. The keywords are `AgentSession`'s."""
    async with AgentSession(runtime, agent, **options) as session:
        return await session.send(message)
