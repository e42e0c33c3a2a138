"""The stream, the parser and the index, called from other Cython code."""

import socket
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apollia_core import TokenStream, ToolCallParser, VectorIndex
from apollia_core.toolcalls import DIALECTS
from tests.toolcalls.strategies import damaged_output
from tests.toolcalls.test_cases import CASES

CALL = '<tool_call>{"name": "recall", "arguments": {"about": "Orléans"}}</tool_call>'
OPEN_STRING = '<tool_call>{"name": "f", "arguments": {"a": "'


def assert_same_events(driver, dialect, output, size, tools=None, **options):
    chunks = [output[at : at + size] for at in range(0, len(output), size)]
    parser, pushed = ToolCallParser(dialect, tools, **options), []
    fed = [event for chunk in chunks for event in parser.feed(chunk)] + parser.close()
    driver.drive(ToolCallParser(dialect, tools, **options), chunks, pushed.append)
    assert pushed == [(event.kind, event.text, event.name, event.reason) for event in fed]


@pytest.mark.parametrize("size", [1, 2, 5, 1000])
def test_push_gives_the_events_of_feed(driver, size):
    for case in CASES:
        options = {"reasoning_open": case.get("reasoning_open", False)}
        assert_same_events(driver, case["dialect"], case["input"].encode(), size, case["tools"], **options)


@pytest.mark.parametrize("dialect", DIALECTS)
@settings(max_examples=25)
@given(data=st.data(), size=st.integers(1, 6), reasoning_open=st.booleans())
def test_push_gives_the_events_of_feed_for_damaged_output(driver, dialect, data, size, reasoning_open):
    output = data.draw(damaged_output(DIALECTS[dialect]))
    assert_same_events(driver, dialect, output, size, reasoning_open=reasoning_open)


def test_errors_reach_the_caller(driver):
    parser = ToolCallParser("hermes")
    with pytest.raises(ZeroDivisionError):
        driver.drive(parser, [b"Some prose"], lambda event: 1 / 0)
    parser.close()
    with pytest.raises(ValueError, match="closed"):
        driver.drive(parser, [b"more"], print)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("before", "chunk", "is_free"),
    [
        ("Il", " était", True),
        ("<think>", "Hm", True),
        (OPEN_STRING, "Orléans", True),
        (OPEN_STRING, '"', False),
    ],
)
async def test_plain_text_passes_while_another_thread_holds_the_gil(driver, before, chunk, is_free):
    parser, stream = ToolCallParser("hermes"), TokenStream()
    parser.feed(before)
    ours, theirs = socket.socketpair()
    with ours, theirs, ThreadPoolExecutor(1) as pool:
        pushed = pool.submit(driver.push_when_told, parser, chunk.encode(), stream, theirs.fileno())
        ours.recv(1)
        assert driver.answers_while_gil_is_held(ours.fileno(), 60_000 if is_free else 100) == is_free
        pushed.result()
    assert await anext(stream) == chunk


@pytest.mark.anyio
async def test_the_example_relays_on_several_threads_while_the_index_changes(relay):
    vectors = np.random.default_rng(0).standard_normal((600, 32), dtype=np.float32)
    index, texts = VectorIndex(32), {}
    index.add(range(100), vectors[:100])
    prose = "Le colis est arrivé. " * 50

    async def relay_and_read(key):
        stream = TokenStream(stop="never")
        async with anyio.create_task_group() as tasks:
            reply = (prose + CALL).encode() * 20
            tasks.start_soon(anyio.to_thread.run_sync, relay, reply, stream, index, vectors[key])
            texts[key] = "".join([text async for text in stream])

    def change():
        index.add(range(100, 600), vectors[100:], threads=2)
        index.add(range(100, 300), vectors[400:], threads=2)
        index.remove(range(300, 600), threads=2)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, change)
        for key in range(4):
            tasks.start_soon(relay_and_read, key)
    assert texts == {key: f"{prose}[note {key}]" * 20 for key in range(4)}
