"""`Ctx`: everything that one agent may use."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Iterable
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, Self

import anyio

from apollia_core.harness.events import Events, Listener
from apollia_core.harness.secrets import Secrets
from apollia_core.harness.toolbox import Toolbox, ToolSource
from apollia_core.harness.tools.offload import Offload
from apollia_core.llm.blocking import BackgroundLoop, BlockingLlm
from apollia_core.llm.budget import BudgetMeter

if TYPE_CHECKING:
    from apollia_core.llm.proxy import LlmProxy
    from apollia_core.memory import Memory


def agent_logger(name: str) -> logging.Logger:
    return logging.getLogger(f"apollia.agent.{name}")


class Ctx:
    """Made by `Runtime.context`. Closing or dropping it frees its memory, MCP servers and offloaded files."""

    def __init__(
        self,
        *,
        llm: LlmProxy,
        loop: BackgroundLoop,
        deps: Any = None,
        memory: Memory | None = None,
        tools: Iterable[ToolSource] = (),
        budget: BudgetMeter | None = None,
        secrets: Secrets | None = None,
        on_event: Listener | None = None,
    ) -> None:
        self.llm = llm
        self.blocking = BlockingLlm(llm, loop)
        self.deps = deps
        self.memory = memory
        self.budget = budget or BudgetMeter()
        self.secrets = secrets or Secrets()
        self.events = Events(on_event)
        self.logger = agent_logger("default")
        self.offload = Offload()
        self._tools = Toolbox(tools, self.budget, self.secrets)
        self.closed = False
        weakref.finalize(self, self._tools.abandon).atexit = False
        weakref.finalize(self, self.offload.close).atexit = False

    @property
    def tools(self) -> Toolbox:
        return self._tools.of(self)

    def __enter__(self) -> Self:
        return self.blocking.run(self.__aenter__())

    def __exit__(self, *exc_info: object) -> None:
        if not self.closed:
            self.blocking.run(self.aclose())

    async def __aenter__(self) -> Self:
        try:
            await self.tools.select()  # A server that cannot start fails here, and not mid-task.
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        if self.closed:
            return
        self.closed = True
        with anyio.CancelScope(shield=True):
            async with AsyncExitStack() as stack:
                if self.memory is not None:
                    stack.push_async_callback(self.memory.aclose)
                stack.callback(self.offload.close)
                stack.push_async_callback(self.tools.aclose)
