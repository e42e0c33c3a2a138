"""Ten times the input costs about ten times the CPU time. Quadratic work would cost a hundred times."""

import gc
import itertools
import time

import pytest

from apollia_core import Runtime, TokenStream, ToolCall, ToolCallParser, react
from apollia_core.errors import ContextOverflow
from apollia_core.testing import ScriptedBackend

pytestmark = pytest.mark.anyio
HI = [{"role": "user", "content": "Hi"}]
fresh = itertools.count()  # Keeps each input out of the caches.


async def assert_linear(work, usual):
    async def cost(size):
        gc.disable()  # A collection costs as much as all that earlier tests left alive.
        try:
            started = time.process_time()
            await work(size)
            return time.process_time() - started
        finally:
            gc.enable()

    await work(usual)
    small = await cost(usual)
    assert await cost(10 * usual) < 35 * small or await cost(10 * usual) < 35 * small


async def send(runtime, messages, **options):
    try:
        await runtime.llm.complete(messages, max_tokens=1, **options)
    except ContextOverflow as overflow:  # The tiny model has 2,048 positions.
        assert "about" not in str(overflow), "the prompt was refused before it was rendered and tokenised"


async def test_a_history(runtime):
    async def work(steps):
        messages = list(HI)
        for n in itertools.islice(fresh, steps):
            call = {"id": f"c{n}", "function": {"name": "locate", "arguments": {"order": n}}}
            result = {"role": "tool", "tool_call_id": f"c{n}", "content": f"Order {n} is in Lyon."}
            messages += [{"role": "assistant", "tool_calls": [call]}, result]
        await send(runtime, messages)

    await assert_linear(work, 50)


async def test_tools(runtime):
    async def work(count):
        tools = [
            {"name": f"f{n}", "description": "Do it. " * 20, "input_schema": {"properties": {f"a{n}": {}}}}
            for n in itertools.islice(fresh, count)
        ]
        await send(runtime, HI, tools=tools)

    await assert_linear(work, 20)


async def test_queued_requests(tiny_model):
    async def work(count):
        asked = [[{"role": "user", "content": str(n)}] for n in itertools.islice(fresh, count)]
        responses = await runtime.llm.complete_many(asked, max_concurrency=count, max_tokens=1)
        assert sum(response.usage.completion_tokens for response in responses) == count

    async with Runtime(tiny_model, threads=1) as runtime:
        await assert_linear(work, 100)


async def test_the_steps_of_a_task_and_the_calls_of_a_step():
    async def locate(order: int):
        return order

    async def task(replies):
        async with Runtime(backends={"script": ScriptedBackend([*replies, "Done."])}) as runtime:
            await react(runtime.context(tools=[locate]), "Track.", "Go.", max_steps=len(replies) + 1)

    def calls(count):
        return [ToolCall(str(n), "locate", {"order": n}) for n in range(count)]

    await assert_linear(lambda count: task(calls(count)), 100)
    await assert_linear(lambda count: task([calls(count)]), 100)


async def test_a_long_call_through_the_stream_and_the_parser():
    async def work(pieces):
        stream, parser = TokenStream(stop=["word word!"]), ToolCallParser("hermes")
        parser.feed('<tool_call>{"name": "say", "arguments": {"text": "')
        for _ in range(pieces):
            stream.write(b"word word ")
            parser.feed(await anext(stream))
        assert "call" in [event.kind for event in parser.feed('"}}</tool_call>')]

    await assert_linear(work, 1000)


async def test_a_store_and_a_query(tmp_path):
    async def work(count):
        memory = runtime.context(memory=tmp_path / f"{next(fresh)}.db").memory
        data = await memory.export()
        data["semantic"] = [{"key": f"k{n}", "value": f"parcel {n}"} for n in range(count)]
        assert await memory.import_data(data) == count
        assert await memory.search(" ".join(map(str, range(count // 10))), any_word=True)
        assert len((await memory.export())["semantic"]) == count

    async with Runtime() as runtime:
        await assert_linear(work, 500)
