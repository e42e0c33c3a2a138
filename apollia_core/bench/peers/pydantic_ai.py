"""pydantic-ai's agent, over a server that speaks OpenAI's Chat Completions."""

from __future__ import annotations

import functools
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import httpx2
import pydantic_ai as ai
from pydantic_ai.messages import ModelMessagesTypeAdapter
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from apollia_core.bench.running.solving import GaveUp, Solve
from apollia_core.harness import McpServer, ToolError
from apollia_core.harness.tools.tool import Invocation, Tool


@dataclass(frozen=True, slots=True)
class PydanticAi:
    url: str
    options: Mapping[str, Any]  # as `react` takes them

    @asynccontextmanager
    async def equipped(self, system: str, tools: Sequence[Any]) -> AsyncGenerator[Solve, None]:
        options = self.options
        limits = ai.UsageLimits(request_limit=options["max_steps"])
        settings = ai.ModelSettings(
            temperature=options["temperature"], max_tokens=options["max_tokens"], seed=options["seed"]
        )
        if options["thinking"] is not None:
            settings["extra_body"] = {"chat_template_kwargs": {"enable_thinking": options["thinking"]}}

        async def solve(request: str, messages: list[Any]) -> str:
            with ai.capture_run_messages() as captured:
                try:
                    return (await agent.run(request, usage_limits=limits, model_settings=settings)).output
                except ai.AgentRunError as error:
                    raise GaveUp(f"{type(error).__name__}: {error}") from error
                finally:
                    messages += ModelMessagesTypeAdapter.dump_python(captured, mode="json")

        async with AsyncExitStack() as stack:
            offered: list[ai.Tool[Any]] = []
            for source in tools:
                if isinstance(source, McpServer):
                    offered += map(_served, await (await stack.enter_async_context(source)).tools())
                else:
                    offered.append(ai.Tool(_recovering(source)))
            http = await stack.enter_async_context(httpx2.AsyncClient(timeout=None, trust_env=False))
            provider = OpenAIProvider(base_url=f"{self.url}/v1", api_key="none", http_client=http)
            # As many retries as steps: by default, a tool's second failure would end the task.
            agent = ai.Agent(
                OpenAIChatModel("local", provider=provider),
                instructions=system,
                tools=offered,
                retries=options["max_steps"],
            )
            yield solve


def _recovering(function: Callable[..., Any]) -> Callable[..., Any]:
    """pydantic-ai shows the model only a `ModelRetry`. Any other exception would end the task."""

    @functools.wraps(function)
    def run(**arguments: Any) -> Any:
        try:
            return function(**arguments)
        except Exception as error:
            raise ai.ModelRetry(str(error)) from error

    return run


def _served(tool: Tool) -> ai.Tool[Any]:
    async def run(**arguments: Any) -> Any:
        try:
            return (await tool.run(Invocation(arguments))).text
        except ToolError as error:
            raise ai.ModelRetry(str(error)) from error

    return ai.Tool.from_schema(run, tool.spec.name, tool.spec.description, tool.spec.input_schema)
