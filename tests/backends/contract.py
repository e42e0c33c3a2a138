"""What every backend must do. The same tests run on played wire formats and on real models."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import anyio
import pytest
from pydantic import BaseModel

from apollia_core import Runtime
from apollia_core.errors import ContextOverflow, IncompleteOutput
from tests.backends.formats import Reply
from tests.backends.server import Broken, Provider, Status

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
STORY = [{"role": "user", "content": "Write a very long story about a lighthouse, in forty chapters."}]


def get_weather(city: Literal["Paris", "Lyon"]) -> str:
    """Give the weather in one city."""


class Capital(BaseModel):
    city: Literal["Paris", "Rome"]
    is_large: bool


def asked_again(*cities):
    """A question that was twice answered with a call per city: even a very small model then does the same."""
    question = {"role": "user", "content": f"What is the weather in {' and in '.join(cities)}?"}
    messages = []
    for turn in "ab":
        calls = [
            {"id": turn + city, "function": {"name": "get_weather", "arguments": json.dumps({"city": city})}}
            for city in cities
        ]
        messages += [question, {"role": "assistant", "tool_calls": calls}]
        messages += [{"role": "tool", "tool_call_id": turn + city, "content": "rain"} for city in cities]
        messages.append({"role": "assistant", "content": "It rains."})
    return [*messages, question]


@dataclass
class Subject:
    runtime: Runtime
    is_idle: Callable[[], bool]
    provider: Provider | None = None  # None where a real model writes the replies

    @property
    def llm(self):
        return self.runtime.llm

    def would_say(self, *steps):
        if self.provider:
            self.provider.play(*steps)

    async def until_idle(self):
        with anyio.fail_after(10):
            while not self.is_idle():
                await anyio.sleep(0.005)


@pytest.mark.anyio
class Contract:
    @pytest.fixture(params=["asyncio", "trio"])
    def anyio_backend(self, request):
        return request.param

    async def test_text(self, subject):
        subject.would_say(Reply("It is Paris."))
        response = await subject.llm.chat(
            "Answer in one short sentence.", "What is the capital of France?", temperature=0, max_tokens=200
        )
        assert "Paris" in response.content
        assert (response.stop_reason, response.tool_calls) == ("end_turn", [])
        assert response.backend == subject.llm.default_backend

    async def test_streaming(self, subject):
        subject.would_say(Reply("The capital is Paris."))
        stream = subject.llm.stream(FRANCE, temperature=0, max_tokens=24)
        pieces = [piece async for piece in stream]
        assert len(pieces) > 1 and all(pieces)
        assert "".join(pieces) == stream.response.content
        assert "Paris" in stream.response.content

    async def test_usage_and_the_token_limit(self, subject):
        subject.would_say(Reply("Once upon a time", cut_off=True, completion_tokens=16))
        response = await subject.llm.complete(STORY, temperature=0, max_tokens=16)
        assert response.stop_reason == "max_tokens"
        assert response.usage.completion_tokens == 16
        assert 15 < response.usage.prompt_tokens <= 100
        assert 0 <= response.usage.cached_tokens <= response.usage.prompt_tokens

    async def test_parallel_tool_calls(self, subject):
        subject.would_say(Reply("", [("get_weather", {"city": city}) for city in ("Paris", "Lyon")]))
        messages = asked_again("Paris", "Lyon")
        response = await subject.llm.complete(messages, tools=[get_weather], temperature=0, max_tokens=120)
        assert [(c.name, c.arguments) for c in response.tool_calls] == [
            ("get_weather", {"city": "Paris"}),
            ("get_weather", {"city": "Lyon"}),
        ]
        assert len({c.id for c in response.tool_calls}) == 2
        assert response.stop_reason == "tool_use"

    async def test_a_tool_error_goes_back_to_the_model(self, subject):
        subject.would_say(Reply("", [("get_weather", {"city": "Lyon"})]), Reply("The station is offline."))
        messages = asked_again("Lyon")
        options = {"tools": [get_weather], "temperature": 0, "max_tokens": 60}
        first = await subject.llm.complete(
            messages, tool_choice="required", parallel_tool_calls=False, **options
        )
        (asked,) = first.tool_calls
        failure = {
            "type": "tool_result",
            "tool_use_id": asked.id,
            "content": "station offline",
            "is_error": True,
        }
        messages += [first.message, {"role": "user", "content": [failure]}]
        second = await subject.llm.complete(messages, tool_choice="none", **options)
        assert second.content and not second.tool_calls
        assert second.usage.prompt_tokens > 0
        if subject.provider:
            sent = json.dumps(subject.provider.bodies[-1])
            flags = ('offline", "is_error": true', '"error": "station offline"', "Error: station offline")
            assert any(flag in sent for flag in flags)

    async def test_schema(self, subject):
        subject.would_say(Reply('{"city": "Paris", "is_large": true}'), Reply('{"city', cut_off=True))
        response = await subject.llm.complete(FRANCE, schema=Capital, temperature=0, max_tokens=100)
        assert isinstance(response.parsed, Capital)
        with pytest.raises(IncompleteOutput) as raised:
            await subject.llm.complete(
                FRANCE, schema=Capital.model_json_schema(), temperature=0, max_tokens=3
            )
        assert raised.value.response.stop_reason == "max_tokens"

    @pytest.mark.parametrize("how", ["cancel", "break", "aclose"])
    async def test_cancellation_stops_the_backend(self, subject, how):
        subject.would_say(Broken("stall", after_text=True), Reply("Paris"))
        stream = subject.llm.stream(STORY, temperature=0)
        with anyio.CancelScope() as scope:
            async for _ in stream:
                if how == "cancel":
                    scope.cancel()
                elif how == "aclose":
                    await stream.aclose()
                else:
                    break
        await subject.until_idle()
        assert stream.response is None
        assert (await subject.llm.complete(FRANCE, temperature=0, max_tokens=4)).content

    async def test_overflow(self, subject):
        if subject.provider:
            subject.would_say(Status(400, subject.provider.format.overflow))
        with pytest.raises(ContextOverflow) as raised:
            await subject.llm.complete([{"role": "user", "content": "one two three four five " * 1000}])
        error = raised.value
        assert error.limit > 0
        assert error.prompt_tokens is None or error.prompt_tokens > error.limit
