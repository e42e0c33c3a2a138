import importlib
import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import anyio
import psutil
import pytest

from apollia_core import McpServer, react
from apollia_core.errors import ApolliaError
from tests.harness.script import call, results

pytestmark = pytest.mark.anyio

SHOP = str(Path(__file__).with_name("shop_server.py"))
TOKEN = {"Authorization": "Bearer shop-token"}
one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@contextmanager
def http_shop():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        process = subprocess.Popen(
            [sys.executable, SHOP, str(listener.fileno())], pass_fds=[listener.fileno()]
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
    assert [(r["is_error"], r["content"][:33]) for r in results(backend)] == [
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_servers_load_from_the_usual_file(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("SHOP_TOKEN", "abc")
    servers = {
        "files": {
            "command": "npx",
            "args": ["-y", "${NO_SUCH:-été}"],
            "env": {"PORT": 80},
            "autoApprove": [],
        },
        "shop": {"type": "http", "url": "http://127.0.0.1/mcp", "headers": {"X-Key": "${SHOP_TOKEN}"}},
        "off": {"command": "x", "disabled": True},
    }
    path = tmp_path / "mcp.json"
    path.write_text(
        json.dumps({"mcpServers": servers}, ensure_ascii=False, indent=1), encoding, newline="\r\n"
    )
    files, shop = McpServer.load(path)
    assert (files.name, files.command, files.args, files.env) == (
        "files",
        "npx",
        ["-y", "été"],
        {"PORT": "80"},
    )
    assert (shop.url, shop.headers) == ("http://127.0.0.1/mcp", {"X-Key": "abc"})


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("{", "not JSON"),
        ("[]", "no 'mcpServers'"),
        ('{"mcpServers": {"a": {}}}', "server 'a': .*command or a url"),
        ('{"mcpServers": {"a": {"command": "x", "args": "-y"}}}', "'args' must be a list"),
        ('{"mcpServers": {"a": {"command": "${NO_SUCH}"}}}', "NO_SUCH is not set"),
        ('{"mcpServers": {"a": {"type": "sse", "url": "http://127.0.0.1"}}}', "SSE"),
    ],
)
def test_a_wrong_file_names_the_fault(tmp_path, text, reason):
    (tmp_path / "mcp.json").write_text(text)
    with pytest.raises(ValueError, match=reason):
        McpServer.load(tmp_path / "mcp.json")
