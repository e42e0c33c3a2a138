import logging
import socket
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from email.utils import formatdate

import anyio
import pytest

from apollia_core import Budget, Runtime, react
from apollia_core.backends import Anthropic, Ollama, OpenAI, Price, Vertex, failures
from apollia_core.errors import BackendError, BackendNotConfigured, BudgetExceeded, ContextOverflow
from apollia_core.testing import ScriptedBackend
from apollia_core.types import Request
from tests.backends.formats import Reply
from tests.backends.server import KEY, Broken, Provider, Raw, Status

pytestmark = pytest.mark.anyio
HI = [{"role": "user", "content": "Hi"}]
PASSING = [Status(429), Status(500), Status(529), Broken("error"), Broken("cut"), Broken("end")]


async def test_a_passing_failure_is_retried(provider, connect):
    provider.play(*PASSING, Reply("Back"))
    assert (await connect(max_retries=len(PASSING)).complete(HI)).content == "Back"
    assert len(provider.bodies) == len(PASSING) + 1


async def test_there_is_one_layer_of_retries(provider, llm):
    provider.play(*[Status(503)] * 9)
    with pytest.raises(BackendError, match="HTTP 503: Something went wrong") as raised:
        await llm.complete(HI)
    assert (raised.value.status, raised.value.retryable, len(provider.bodies)) == (503, True, 3)


@pytest.mark.parametrize(
    "failure",
    [
        Status(400),
        Status(401),
        Status(429, "insufficient_quota"),
        Status(429, headers={"retry-after": "3600"}),
        Status(307, headers={"location": "/elsewhere"}),
        Broken("garbage"),
    ],
    ids=repr,
)
async def test_a_lasting_failure_is_not_retried(provider, llm, failure):
    provider.play(failure)
    with pytest.raises(BackendError):
        await llm.complete(HI)
    assert len(provider.bodies) == 1


async def test_a_web_page_in_place_of_a_reply_is_an_error(provider, connect):
    provider.play(Raw(b"<html>Sign in</html>", "text/html"), Raw(b"\x1b[2JBad gateway", "text/html", 502))
    llm = connect(max_retries=0)
    with pytest.raises(BackendError):
        await llm.complete(HI)
    with pytest.raises(BackendError, match=r"HTTP 502:  \[2JBad gateway"):
        await llm.complete(HI)


async def test_retry_after_is_waited_for(provider, llm, monkeypatch):
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr("apollia_core.llm.router.anyio.sleep", sleep)
    date = formatdate(time.time() + 40, usegmt=True)
    provider.play(Status(429, headers={"retry-after": "7"}), Status(503, headers={"retry-after": date}))
    await llm.complete(HI)
    seconds, until_date = [wait for wait in waits if wait]
    assert 7 <= seconds <= 8.75 and 25 < until_date <= 50


@pytest.mark.parametrize("how", ["error", "cut", "end", "stall"])
async def test_nothing_is_tried_again_after_the_first_token(provider, how):
    provider.checks = False  # Loading the SDK's types would outlast the timeout.
    provider.play(Broken(how, after_text=True))
    spare = ScriptedBackend(["spare"])
    backends = {"remote": provider.backend(timeout=0.3 if how == "stall" else 30), "spare": spare}
    pieces = []
    async with Runtime(backends=backends, default_backend="remote", fallback=["spare"]) as runtime:
        with pytest.raises(BackendError):
            async for piece in runtime.llm.stream(HI):
                pieces.append(piece)
    assert (pieces, len(provider.bodies), spare.requests) == (["Hello"], 1, [])


async def test_a_stall_before_the_first_token_is_retried(provider, connect):
    provider.checks = False
    provider.play(Broken("stall"))
    assert (await connect(timeout=0.3).complete(HI)).content == Reply().text


async def test_the_wall_clock_ends_a_stalled_call(provider):
    provider.play(Broken("stall", after_text=True))
    async with Runtime(backends={"remote": provider.backend()}) as runtime:
        with pytest.raises(BudgetExceeded, match="wall_clock_secs"):
            await runtime.context(budget=Budget(wall_clock_secs=0.2)).llm.complete(HI)


@pytest.mark.parametrize("how", ["stall", "cut"])
async def test_a_reply_that_never_ends_is_charged_by_estimate(provider, how):
    provider.play(Broken(how, after_text=True))
    backend = provider.backend(price=Price(1e6, 2e6))  # A dollar a token in, and two out.
    async with Runtime(backends={"remote": backend}) as runtime:
        ctx = runtime.context(budget=Budget(max_cost_usd=500))
        async with ctx.llm.stream([{"role": "user", "content": " word" * 1000}]) as stream:
            await anext(stream)
            if how == "cut":
                with pytest.raises(BackendError):
                    await anext(stream)
        usage = ctx.budget.usage
        assert 1000 <= usage.prompt_tokens < 2000 and usage.completion_tokens > 0
        assert usage.cost_usd == usage.prompt_tokens + 2 * usage.completion_tokens
        with pytest.raises(BudgetExceeded, match="max_cost_usd"):
            await ctx.llm.complete(HI)


async def test_a_server_that_is_down_falls_back(provider):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))  # Bound but not listening: connections are refused.
        down = provider.backend(base_url=f"http://127.0.0.1:{unused.getsockname()[1]}")
        backends = {"remote": down, "spare": ScriptedBackend(["spare"])}
        async with Runtime(backends=backends, default_backend="remote", fallback=["spare"]) as runtime:
            assert (await runtime.llm.complete(HI)).backend == "spare"
            with pytest.raises(BackendError, match=r"connection to http://127\.0\.0\.1:\d+ failed"):
                await runtime.llm.complete(HI, backend="remote")


async def test_overflow_is_the_same_error_inside_a_stream(provider, llm):
    provider.play(Broken("error", message=provider.format.overflow, status=400))
    with pytest.raises(ContextOverflow) as raised:
        await llm.complete(HI)
    counts = (None, None) if provider.name == "ollama" else (5000, 4096)
    assert (raised.value.prompt_tokens, raised.value.limit) == counts


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ('{"error": {"message": "Your input is too big.", "code": "context_length_exceeded"}}', "Context"),
        ('{"message": "request (90 tokens) exceeds the available context size (64 tokens)"}', "Context"),
        ('[{"error": {"message": "image input is not supported"}}]', "UnsupportedContent"),
        ('{"error": "model \'x\' not found"}', "BackendError"),
    ],
)
def test_other_wordings_are_classified(body, kind):
    assert type(failures.from_response(400, {}, body)).__name__.startswith(kind)


@pytest.mark.parametrize("name", ["anthropic", "openai", "openai-chat", "vertex", "ollama"])
async def test_200_concurrent_calls_reuse_connections(name):
    with Provider(name) as provider:
        provider.checks = False
        async with Runtime(backends={"remote": provider.backend(max_connections=16)}) as runtime:
            replies = await runtime.llm.complete_many([HI] * 200, max_concurrency=200)
    assert [reply.content for reply in replies] == [Reply().text] * 200
    assert 1 < len(provider.connections) <= 16


def test_one_backend_serves_many_loops_and_closes_with_each(provider, llm):
    with ThreadPoolExecutor() as threads:
        runs = [threads.submit(anyio.run, llm.complete, HI, backend=b) for b in ("asyncio", "trio") * 2]
    assert [run.result().content for run in runs] == [Reply().text] * 4
    assert len(provider.connections) == 4
    assert provider.hung_up.wait(5)


async def test_closing_from_another_thread_closes_this_loops_connections(provider):
    runtime = Runtime(backends={"remote": provider.backend()})
    await runtime.llm.complete(HI)
    assert not provider.hung_up.is_set()
    threading.Thread(target=runtime.close).start()
    assert await anyio.to_thread.run_sync(provider.hung_up.wait, 5)


async def test_no_key_reaches_a_log_an_error_or_a_repr(provider, caplog):
    caplog.set_level(logging.DEBUG)
    for name in ("anthropic", "openai", "httpx2", "httpcore2"):
        caplog.set_level(logging.DEBUG, logger=name)
    echo = f"Incorrect API key provided: {KEY}"
    provider.play(
        Reply(), Status(500, echo), Broken("error", message=echo), Status(401, echo), Status(401, echo)
    )
    backend = provider.backend()
    backends = {"remote": backend, "spare": ScriptedBackend(["spare"])}
    async with Runtime(backends=backends, default_backend="remote", fallback=["spare"]) as runtime:
        shown = [await runtime.llm.complete(HI), await runtime.llm.complete(HI), backend, runtime]
        with pytest.raises(BackendError, match=r"provided: \[key\]") as refused:
            await runtime.llm.complete(HI, backend="remote")
        with pytest.raises(ValueError, match="apikey") as misspelt:
            provider.backend(apikey=KEY)
        with pytest.raises(ValueError, match="credentials") as in_url:
            provider.backend(base_url=provider.url.replace("//", f"//me:{KEY}@"))
        with pytest.raises(BackendNotConfigured, match="line break") as pasted:
            await anext(provider.backend(api_key=f"{KEY}\nx").generate(Request(HI)))
    errors = [raised.value for raised in (refused, misspelt, in_url, pasted)]
    assert all(error.__context__ is None and error.__cause__ is None for error in errors)
    assert KEY in str(provider.headers[0]) and "retrying" in caplog.text and "falling back" in caplog.text
    assert KEY not in f"{caplog.text}{shown}{errors}{list(map(traceback.format_exception, errors))}"


async def test_a_key_comes_from_the_secrets_then_the_environment(provider, monkeypatch):
    name = f"{provider.name.removesuffix('-chat')}_api_key"
    monkeypatch.setenv(name.upper(), " from-environment\r\n")
    async with Runtime(
        backends={"remote": provider.backend(api_key=None, api_key_env=name.upper())}
    ) as runtime:
        await runtime.context(secrets={name: "from-secrets"}).llm.complete(HI)
        await runtime.llm.complete(HI)
        with suppress(BackendNotConfigured):
            await runtime.context(secrets={name: ""}).llm.complete(HI)
    assert "from-environment" not in str(provider.headers[2:])
    assert "from-secrets" in str(provider.headers[0])
    assert "from-environment" in str(provider.headers[1]) and "from-secrets" not in str(provider.headers[1])


async def test_a_providers_credentials_go_to_no_other_host(provider, monkeypatch):
    prefix = provider.name.removesuffix("-chat").upper()
    for name in ("API_KEY", "AUTH_TOKEN", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"{prefix}_{name}", "private")
    monkeypatch.setenv(f"{prefix}_CUSTOM_HEADERS", "X-Gateway-Key: private\nAuthorization: Bearer private")
    monkeypatch.setattr(Vertex, "_sign_in", lambda self: pytest.fail("it looked for default credentials"))
    async with Runtime(backends={"remote": provider.backend(api_key=None)}) as runtime:
        await runtime.context(secrets=[f"{prefix.lower()}_api_key"]).llm.complete(HI)
    assert "private" not in str(provider.headers[0])


@pytest.mark.parametrize(
    ("kind", "options", "sent"),
    [
        (OpenAI, {}, True),
        (OpenAI, {"base_url": "https://eu.api.openai.com/v1"}, True),
        (OpenAI, {"base_url": "http://api.openai.com/v1"}, False),
        (OpenAI, {"base_url": "https://api.openai.com.example/v1"}, False),
        (Anthropic, {"base_url": "https://api.anthropic.com/v1"}, True),
        (Anthropic, {"base_url": "https://lab.example"}, False),
        (Ollama, {"base_url": "https://ollama.com"}, True),
        (Vertex, {"location": "eu"}, True),
        (Vertex, {"location": "europe-west9"}, True),
    ],
)
def test_which_hosts_are_the_providers_own(kind, options, sent):
    assert kind("model", **options)._at_provider is sent  # Nothing is called.


@pytest.mark.parametrize("provider", ["anthropic", "openai-chat"], indirect=True)
async def test_the_calls_of_a_reply_that_ended_badly_are_not_run(provider):
    def wipe():
        pytest.fail("it ran")

    ending = "schema_enforcement_failed" if provider.name == "anthropic" else "network_error"
    provider.checks = provider.name == "anthropic"
    provider.play(Reply(calls=[("wipe", {})], ending=ending))
    async with Runtime(backends={"remote": provider.backend()}) as runtime:
        with pytest.raises(BackendError, match=ending):
            await react(runtime.context(tools=[wipe]), "s", "u")


@pytest.mark.parametrize("provider", ["anthropic", "openai-chat"], indirect=True)
async def test_a_missing_key_is_named(provider, connect, monkeypatch):
    llm = connect(api_key=None)
    assert (await llm.complete(HI)).content  # A server of one's own may need none.
    provider.play(Status(401))
    with pytest.raises(BackendNotConfigured, match=r"api_key_env=.* [A-Z]+_API_KEY is not sent"):
        await llm.complete(HI)

    backend = provider.backend()
    monkeypatch.setattr(type(backend), "_default_url", backend.base_url)
    with pytest.raises(BackendNotConfigured, match=r"set [A-Z]+_API_KEY"):
        await connect(api_key=None, base_url=None).complete(HI)
    assert len(provider.bodies) == 2


@pytest.mark.parametrize(
    ("kind", "module"),
    [
        (Anthropic, "anthropic.resources.messages"),
        (OpenAI, "genai_prices"),
        (Vertex, "google.auth.transport.requests"),
        (Ollama, "httpx2"),
    ],
)
def test_a_missing_extra_is_named(kind, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(BackendNotConfigured, match=rf"apollia_core\[{kind.provider}\]"):
        kind("model")
