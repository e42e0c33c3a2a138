import os
import signal
import socket
import subprocess
import sys

import httpx2
import pytest

from apollia_core.testing import ScriptedBackend
from tests.serve.crowd import crowd
from tests.serve.servers import CHAT, COMMAND, HI, as_command, head, in_thread, raw_request, until

KEY = "sk-test-7f3a"


def refusal(*command):
    environment = os.environ | {"APOLLIA_API_KEY": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    return done.stderr


def test_what_stops_the_start_is_said_before_the_model_loads():
    command = [*COMMAND, "--model", "absent.gguf"]
    assert "set an API key" in refusal(*command, "--host", "0.0.0.0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal(*command, "--port", str(taken.getsockname()[1]))
    without_extra = "import sys; sys.modules['uvicorn'] = None; from apollia_core.cli import main; main()"
    assert "apollia_core[serve]" in refusal(sys.executable, "-c", without_extra, *command[3:])


def refuses_connections(server):
    try:
        server.send(b"").close()
    except ConnectionError:
        return True


def test_sigterm_lets_a_request_finish_and_the_key_reaches_no_log(tiny_model):
    with as_command(tiny_model, key=f"{KEY}\r") as server:
        assert server.openai.models.list().data[0].id == "tiny"
        assert server.http.get("/v1/models", params={"key": KEY}, headers={"authorization": ""}).is_error
        request = raw_request(f"Authorization: Bearer {KEY}", stream=True, max_tokens=50, temperature=0)
        with server.send(request[:-1]) as connection:
            until(lambda: not server.is_idle())
            server.process.send_signal(signal.SIGTERM)
            until(lambda: refuses_connections(server))
            connection.sendall(request[-1:])
            reply = connection.makefile("rb").read()
        assert b'"finish_reason":"length"' in reply
        assert b"data: [DONE]" in reply
        assert server.process.wait(60) == 0
        assert KEY not in server.output() and server.output().startswith(f"Serving at {server.url}/v1\n")
        assert " POST /v1/chat/completions 200 prompt_tokens=" in server.output().splitlines()[-1]


def test_what_outlasts_the_drain_is_told_so_and_a_stalled_client_delays_no_exit(chat_model):
    endless = {"json_schema": {"schema": {"type": "array", "minItems": 900}}, "type": "json_schema"}
    body = {"messages": HI, "stream": True, "response_format": endless}
    with as_command(chat_model, "--drain-secs", "0") as server, server.send(head(50)):
        with server.http.stream("POST", CHAT, json=body) as response:
            server.process.send_signal(signal.SIGTERM)
            assert "the runtime is closed" in response.read().decode().splitlines()[-2]
        assert server.process.wait(30) == 0
        with pytest.raises(httpx2.TransportError):
            server.post()


def test_a_config_file_chooses_the_backend(tiny_model, tmp_path):
    with in_thread(ScriptedBackend(["From afar."])) as upstream:
        backend = f'type = "openai"\nmodel = "local"\nbase_url = "{upstream.url}/v1"\napi_key = "none"'
        (tmp_path / "a.toml").write_text(f'default_backend = "far"\n[backends.far]\n{backend}')
        with as_command(tiny_model, "--config", tmp_path / "a.toml") as server:
            completion = server.chat(model="far")
            assert (completion.model, completion.choices[0].message.content) == ("far", "From afar.")
            assert server.openai.models.list().data[0].id == "far"


def test_500_connections_of_which_half_leave(tiny_model):
    with as_command(tiny_model) as server:
        crowd(server)
