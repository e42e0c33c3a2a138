"""What the task suite asks of an agent, and ours."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from apollia_core.errors import ApolliaError
from apollia_core.harness import Conversation, react
from apollia_core.runtime import Runtime


class GaveUp(ApolliaError):
    """A peer ended a task with an error of its own."""


class Solve(Protocol):
    async def __call__(self, request: str, messages: list[Any]) -> str:
        """The answer. It adds the conversation to `messages` as JSON data, also when it fails."""


class Agent(Protocol):
    def equipped(self, system: str, tools: Sequence[Any]) -> AbstractAsyncContextManager[Solve]: ...


@dataclass(frozen=True, slots=True)
class React:
    runtime: Runtime
    options: Mapping[str, Any] = field(default_factory=dict)

    @asynccontextmanager
    async def equipped(self, system: str, tools: Sequence[Any]) -> AsyncGenerator[Solve, None]:
        async def solve(request: str, messages: list[Any]) -> str:
            history = Conversation()
            try:
                answer: str = await react(ctx, system, request, history=history, **self.options)
                return answer
            finally:
                messages += history.transcript

        async with self.runtime.context(tools=tools) as ctx:
            yield solve
