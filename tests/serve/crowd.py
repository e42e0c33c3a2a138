"""500 connections at once, half of them dropped in mid-stream. `make crowd` runs ten rounds."""

import asyncio
import re
from collections import Counter

import psutil

from tests.serve.servers import as_command, raw_request, until

CONNECTIONS = 500
LEAVERS_TOKENS = 1000


async def visit(port, number, all_connected):
    leaves = number % 2
    request = raw_request(
        "Connection: close",
        messages=[{"role": "user", "content": f"Tell a long story, number {number % 50}."}],
        stream=True,
        temperature=0,
        max_tokens=LEAVERS_TOKENS if leaves else 3,
    )
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        if all_connected:
            await all_connected.wait()
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        if head.startswith(b"HTTP/1.1 429"):
            assert b"retry-after: 1" in head
            if not leaves:
                return "429"
        elif leaves:
            assert b'"content"' in await reader.readuntil(b"\n\n")
            return "dropped"
        else:
            assert b"data: [DONE]" in await reader.read()
            return "answered"
    finally:
        writer.transport.abort()
    await asyncio.sleep(1)
    return await visit(port, number, None)  # It can leave in mid-stream only once it is let in.


def crowd(server):
    async def main():
        barrier = asyncio.Barrier(CONNECTIONS)
        async with asyncio.timeout(600):
            return await asyncio.gather(*(visit(server.port, n, barrier) for n in range(CONNECTIONS)))

    before = server.metric("apollia_generated_tokens_total")
    outcomes = Counter(asyncio.run(main()))
    until(server.is_idle)
    assert outcomes["dropped"] == outcomes["answered"] + outcomes["429"] == CONNECTIONS / 2
    assert outcomes["answered"]
    assert server.metric("apollia_generated_tokens_total") - before < outcomes["dropped"] * LEAVERS_TOKENS / 2
    _, *lines = server.output().splitlines()
    assert [line for line in lines if not re.search(r" POST /v1/chat/completions (200|429|499) ", line)] == []
    return outcomes


def test_memory_is_flat_over_ten_rounds(chat_model):
    # A cache takes memory as it fills, so this one is small enough to be full after the first round.
    with as_command(chat_model, "--cache-tokens", "1024") as server:
        process, resident = psutil.Process(server.process.pid), []
        for number in range(1, 11):
            outcomes = crowd(server)
            resident.append(process.memory_info().rss / 2**20)
            print(
                f"round {number}: {dict(outcomes)}, {resident[-1]:.1f} MiB, {process.num_fds()} descriptors"
            )
        assert max(resident[5:]) < max(resident[:5]) + 8
        assert process.num_fds() < 30
