import importlib
import socket
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import anyio
import psutil
import pytest
from mcp import Client

from apollia_core import Conversation, McpServer, react
from apollia_core.errors import ApolliaError
from apollia_core.harness.events import ToolProgress
from tests.harness.script import call, results

pytestmark = pytest.mark.anyio

SHOP = str(Path(__file__).with_name("shop_server.py"))
TOKEN = {"Authorization": "Bearer shop-token"}
one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@contextmanager
def http_shop(script=SHOP, *flags):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        process = subprocess.Popen(
            [sys.executable, script, str(listener.fileno()), *flags], pass_fds=[listener.fileno()]
        )
    try:
        yield url
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def url():
    with http_shop() as address:
        yield address


@pytest.fixture(params=["stdio", "http"])
def shop(request):
    if request.param == "stdio":
        return McpServer(sys.executable, [SHOP], name="shop")
    return McpServer(request.getfixturevalue("url"), name="shop", headers=TOKEN)


async def test_results_errors_and_a_hang(scripted, shop):
    calls = [call("stock_count", item="café"), call("refuse"), call("hang"), call("photo"), call("wipe")]
    ctx, backend = scripted([calls, "done"])
    await react(ctx, "s", "u", tools=[shop], tool_timeout=1)
    assert len(backend.requests[0].tools) == 7  # four pages
    assert [(r["is_error"], r["content"].partition("\n")[0][:33]) for r in results(backend)] == [
        (False, '{"café": 3}'),
        (True, "out of stock"),
        (True, "timed out after 1 s"),
        (False, "[image content, not shown]"),
        (True, "not run: this tool needs approval"),
    ]
    assert (await ctx.tools.call("mcp:shop/stock.count", {"item": "tea"}))["structured"] == {"tea": 3}


async def test_clashing_names_take_their_server_s(scripted, url):
    def refuse():
        return "mine"

    north = McpServer(url, name="north", headers=TOKEN, only=["pid", "refuse", "photo"])
    south = McpServer(url, name="south", headers=TOKEN, only=["pid"])
    ctx, _ = scripted(tools=[north, south, refuse])
    async with ctx:
        assert ctx.tools.list_tools() == ["refuse", "north__pid", "north__refuse", "photo", "south__pid"]
        assert await ctx.tools.call("refuse") == {"content": "mine"}
        assert (await ctx.tools.call("south__pid"))["content"].isdigit()
    with pytest.raises(ValueError, match="has no tool 'pids'"):
        await McpServer(url, headers=TOKEN, only=["pids"]).__aenter__()


@one_loop
async def test_a_dead_process_is_an_error_and_starts_again(scripted, anyio_backend):
    replies = [call("pid"), call("die"), call("pid"), "done"]
    ctx, backend = scripted(replies, tools=[McpServer(sys.executable, [SHOP], name="shop")])
    await react(ctx, "s", "u")
    before, died, after = results(backend)
    assert died["is_error"] and "MCP server 'shop' failed" in died["content"]
    assert int(before["content"]) != int(after["content"])


@one_loop
async def test_a_dead_http_server_is_an_error(scripted, anyio_backend):
    with http_shop() as address:
        ctx, backend = scripted([call("die"), call("pid"), "done"], tools=[McpServer(address, headers=TOKEN)])
        assert await react(ctx, "s", "u") == "done"
    assert [result["is_error"] for result in results(backend)] == [True, True]


async def test_tasks_share_a_server_until_the_last_one_closes(scripted):
    server = McpServer(sys.executable, [SHOP])
    (first, _), (second, _) = scripted(tools=[server]), scripted(tools=[server])
    pids = set()

    async def ask(ctx):
        pids.add(int((await ctx.tools.call("pid"))["content"]))

    for work in [
        (first.__aenter__,),
        (ask, first),
        (ask, second),
        (first.aclose,),
        (ask, second),
        (second.aclose,),
    ]:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(*work)
    assert len(pids) == 1 and not psutil.pid_exists(pids.pop())


async def test_cancelling_a_call_leaves_no_child(scripted):
    ctx, _ = scripted([call("hang")], tools=[McpServer(sys.executable, [SHOP])])
    with anyio.CancelScope() as scope:
        async with ctx:
            pid = int((await ctx.tools.call("pid"))["content"])
            scope.deadline = anyio.current_time() + 0.1
            await react(ctx, "s", "u")
    assert scope.cancelled_caught and not psutil.pid_exists(pid)


@one_loop
@pytest.mark.parametrize("cancelled", [True, False])
async def test_a_server_that_never_answers_is_ended(anyio_backend, cancelled):
    importlib.import_module("mcp")  # So that the wait below is for the server.
    children = set(psutil.Process().children())
    mute = McpServer(
        sys.executable, ["-c", "import time; time.sleep(60)"], startup_timeout=60 if cancelled else 0.3
    )
    with anyio.fail_after(30), pytest.raises(TimeoutError if cancelled else ApolliaError) as raised:
        with anyio.fail_after(0.3 if cancelled else None):
            await mute.__aenter__()
    assert cancelled or "no answer within 0.3 s" in str(raised.value)
    assert set(psutil.Process().children()) <= children


async def test_a_failed_start_says_why_without_the_key(url):
    crash = ["-c", "import os, sys; sys.exit('bad key ' + os.environ['KEY'])"]
    for server, reason in [
        (McpServer("no-such-command"), "No such file"),
        (McpServer(sys.executable, crash, env={"KEY": "sk-private"}), r"bad key \[secret\]"),
        (
            McpServer(f"{url}?key=sk-private", headers={"Authorization": "Bearer sk-private"}),
            "HTTP 401",
        ),
    ]:
        with pytest.raises(ApolliaError, match=f"(?s)could not start: .*({reason})") as raised:
            await server.__aenter__()
        assert "sk-private" not in f"{raised.value} {server}"


DESK = str(Path(__file__).with_name("desk_server.py"))


@pytest.fixture(scope="module")
def desk():
    """One process for all its tests. Each `McpServer` made from it has its own options."""
    with http_shop(DESK) as address:
        yield partial(McpServer, address)


@one_loop
async def test_a_tool_is_dangerous_unless_its_server_says_otherwise(scripted, desk, anyio_backend):
    names = ["drop_table", "titled", "append", "count"]
    ctx, backend = scripted([[*(call(name, table="t") for name in names), call("drop_table")], "done"] * 4)
    with pytest.raises(ValueError, match=r"'drop_table', 'titled'.*approve=.*dangerous="):
        await react(ctx, "s", "u", tools=[desk(only=names)])
    assert not backend.requests
    for options, asked_about in [
        ({}, ["drop_table", "titled"]),
        ({"dangerous": False}, []),
        ({"dangerous": ["count"]}, ["count"]),
        ({"trusted": ["titled"], "exclude": ["append"]}, ["drop_table"]),
    ]:
        asked = []
        await react(ctx, "s", "u", tools=[desk(**options)], approve=lambda c, a=asked: bool(a.append(c.name)))
        assert sorted(asked) == asked_about  # The call with no table is not asked about.
    assert "unknown tool 'append'" in results(backend)[2]["content"]


@one_loop
async def test_all_that_a_server_says_reaches_the_model(scripted, desk, anyio_backend):
    seen = []
    calls = [call("report"), call("count", table="t"), call("link"), call("slow")]
    ctx, backend = scripted([calls, "done", "again"], tools=[desk(dangerous=False)], on_event=seen.append)
    history = Conversation()
    await react(ctx, "s", "u", history=history)
    assert [result["content"] for result in results(backend)] == [
        'Found 1 row.\n{"rows": [{"id": 7}]}',
        "3",
        "[resource: file:///q3.pdf, q3, Third quarter]",
        "done",
    ]
    assert [(e.call.name, e.done, e.total, e.message) for e in seen if isinstance(e, ToolProgress)] == [
        ("slow", 1, 2, "half")
    ]
    await react(ctx, "", "u", history=history)
    assert {request.messages[0]["content"] for request in backend.requests} == {"s\n\nTables are lower-case."}


@one_loop
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_changed_tool_list_is_followed(scripted, anyio_backend, monkeypatch, mode):
    monkeypatch.setattr("apollia_core.harness.mcp.connection.Client", partial(Client, mode=mode))
    server = McpServer(sys.executable, [DESK], dangerous=False)

    async def wait():
        while not server.revision:
            await anyio.sleep(0.01)

    ctx, backend = scripted([[call("unlock"), call("wait")], call("extra"), "done"], tools=[server, wait])
    await react(ctx, "s", "u", tool_timeout=20)
    assert ["extra" in [tool.name for tool in r.tools] for r in backend.requests] == [False, True, True]
    assert results(backend)[-1]["content"] == "extra"


@one_loop
async def test_an_sse_server_works(scripted, anyio_backend):
    with http_shop(DESK, "sse") as address:
        ctx, _ = scripted(tools=[McpServer(address.replace("/mcp", "/sse"), sse=True)])
        async with ctx:
            assert (await ctx.tools.call("count", {"table": "t"}))["content"] == "3"


async def test_a_servers_image_reaches_a_model_that_can_see(scripted, shop):
    ctx, backend = scripted([call("photo"), "done"])
    backend.takes_images = True
    await react(ctx, "s", "u", tools=[shop])
    assert [block["type"] for block in results(backend)[0]["content"]] == ["text", "image"]
