"""Who is let in, and what a client can hold."""

import itertools
import socket
from contextlib import ExitStack

import anyio
import httpx2
import pytest

from apollia_core import Runtime
from apollia_core.serve import Settings, create_app
from apollia_core.testing import ScriptedBackend
from apollia_core.types import TextDelta
from tests.engine.random_models import write_model
from tests.serve import servers
from tests.serve.servers import CHAT, HI, head, in_thread, raw_request, until

KEY = "sk-test-7f3a"
PAGE = "http://localhost:3000"


def scripted():
    return ScriptedBackend(itertools.repeat("Hello there."))


class Endless(ScriptedBackend):
    """Writes `piece` for ever. With none, it is like a request that waits in the queue."""

    def __init__(self, piece=None):
        super().__init__([])
        self.piece, self.running = piece, 0

    async def generate(self, request):
        self.running += 1
        try:
            while True:
                if self.piece:
                    yield TextDelta(self.piece)
                await anyio.sleep(0.005)
        finally:
            self.running -= 1


@pytest.fixture(scope="module")
def open_server():
    with in_thread(scripted(), max_body_bytes=1000, max_requests=1) as server:
        yield server


@pytest.fixture(scope="module")
def keyed():
    with in_thread(scripted(), api_key=KEY, allowed_hosts=["Models.test"], allowed_origins=[PAGE]) as server:
        yield server


@pytest.mark.parametrize(
    ("headers", "without_key", "with_key"),
    [
        ({"host": "LOCALHOST:1"}, 200, 200),
        ({"host": "[::1]:1"}, 200, 200),
        ({"host": "localhost:1", "origin": "http://localhost:1"}, 200, 200),
        ({"host": "192.0.2.1:1"}, 403, 200),
        ({"host": "models.test"}, 403, 200),
        ({"origin": PAGE}, 403, 200),
        ({"host": "other.test"}, 403, 403),
        ({"host": "localhost.other.test"}, 403, 403),
        ({"host": "other.test", "origin": "http://other.test"}, 403, 403),
        ({"origin": "http://other.test"}, 403, 403),
        ({"origin": "null"}, 403, 403),
    ],
)
def test_foreign_hosts_and_origins_are_refused(open_server, keyed, headers, without_key, with_key):
    assert (open_server.post(headers).status_code, keyed.post(headers).status_code) == (without_key, with_key)


def test_an_allowed_page_gets_leave_to_read(keyed):
    asking = {"origin": PAGE, "access-control-request-method": "POST", "authorization": ""}
    for response in (keyed.http.options(CHAT, headers=asking), keyed.post({"origin": PAGE})):
        assert response.raise_for_status().headers["access-control-allow-origin"] == PAGE


@pytest.mark.parametrize("value", [b"", KEY, f"Basic {KEY}", f"Bearer {KEY}x", b"Bearer \xe9"])
def test_all_but_health_needs_the_key(keyed, value):
    headers = {"authorization": value}
    for response in (keyed.post(headers), keyed.http.get("/metrics", headers=headers)):
        assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
        assert KEY not in response.text
    assert keyed.http.get("/health", headers=headers).json() == {"status": "ok"}


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize(("peer", "status"), [("127.0.0.1", 200), ("192.0.2.1", 403)])
async def test_without_a_key_only_this_machine_is_answered_whatever_serves_the_app(peer, status):
    async with Runtime(backends={"test": scripted()}) as runtime:
        in_process = httpx2.ASGITransport(create_app(runtime), client=(peer, 1))
        async with httpx2.AsyncClient(transport=in_process, base_url="http://localhost") as client:
            assert (await client.post(CHAT, json={"messages": HI, "stream": True})).status_code == status


@pytest.mark.parametrize(
    "options",
    [
        {"api_key": ""},
        {"api_key": f"{KEY} \n"},
        {"max_requests": 0},
        {"allowed_hosts": "models.test"},
        {"allowed_hosts": ["models.test:80"]},
        {"allowed_origins": ["*"]},
        {"allowed_origins": [f"{PAGE}/"]},
    ],
)
def test_settings_that_would_not_do_what_they_seem_to_are_refused(options):
    with pytest.raises(ValueError, match=r"must|allowed") as error:
        Settings(**options)
    assert KEY not in f"{error.value} {Settings(api_key=KEY)}"


def test_a_large_body_is_refused_before_it_has_all_arrived(open_server):
    for start in (head(1001), head(None) + b"3e9\r\n" + b" " * 1001 + b"\r\n"):
        with open_server.send(start) as connection:
            assert connection.recv(12) == b"HTTP/1.1 413"
    sent_whole = open_server.http.post(CHAT, content=b" " * 4_000_000)
    assert sent_whole.json()["error"]["code"] == "request_too_large"
    body = raw_request().partition(b"\r\n\r\n")[2].ljust(1000)
    assert open_server.http.post(CHAT, content=iter([body[:9], body[9:]])).status_code == 200


def test_a_place_is_free_as_soon_as_its_reply_is_read(open_server):
    assert {open_server.post(stream=bool(n % 2)).status_code for n in range(40)} == {200}


def test_an_offer_to_upgrade_is_passed_over(open_server):
    with open_server.send(raw_request("Connection: Upgrade", "Upgrade: h2c")) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize(("piece", "stream"), [(None, True), ("word ", True), ("word ", False)])
def test_the_queue_is_bounded_and_a_client_that_leaves_frees_its_request(piece, stream, caplog):
    backend = Endless(piece)
    with in_thread(backend, max_requests=2) as server:
        with server.send(raw_request(stream=stream)), server.send(head(50) + b"{"):
            until(lambda: backend.running and server.metric("apollia_http_requests_in_flight") == 2)
            refused = server.post()
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert server.http.get("/health").status_code == 200
        until(server.is_idle)
        assert backend.running == 0
        assert [server.metric("apollia_http_requests_total", status=s) for s in ("429", "499")] == [1, 2]
    assert caplog.records == []


def test_a_client_that_stops_sending_or_reading_loses_its_place():
    backend = Endless("word " * 100_000)
    with in_thread(backend, client_timeout_secs=0.3) as server:
        with server.send(head(50) + b"{") as connection:
            assert connection.recv(12) == b"HTTP/1.1 408"
        with server.send(raw_request(stream=True)) as connection:
            assert connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
            until(server.is_idle)
            assert backend.running == 0


@pytest.mark.parametrize(("earlier", "sent"), [(b"", b""), (b"", b"POST /v1"), (raw_request(), b"POST /v1")])
def test_a_connection_whose_headers_never_end_is_closed(earlier, sent):
    with in_thread(scripted(), client_timeout_secs=0.3) as server, server.send(earlier) as connection:
        if earlier:
            assert connection.recv(12) == b"HTTP/1.1 200"
            until(server.is_idle)
        connection.sendall(sent)
        connection.settimeout(10)
        assert b"HTTP/1.1" not in connection.makefile("rb").read()


def test_a_reply_may_take_longer_than_headers_may():
    with in_thread(Endless(), client_timeout_secs=0.1) as server, server.send(raw_request()) as connection:
        connection.settimeout(0.6)
        with pytest.raises(TimeoutError):
            connection.recv(1)


def test_idle_connections_leave_room_for_others_and_the_log_quiet(tmp_path, monkeypatch):
    monkeypatch.setattr(
        servers, "COMMAND", ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *servers.COMMAND]
    )
    with servers.as_command(write_model(tmp_path / "tiny.gguf", "llama")) as client, ExitStack() as stack:
        before = client.output()
        for _ in range(400):
            stack.enter_context(client.send(b""))
        assert client.http.get("/health", timeout=10).is_success
        assert client.post(max_tokens=1).is_success
        assert "Too many" not in (log := client.output().removeprefix(before)) and log.count("\n") <= 2
