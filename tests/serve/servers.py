"""Servers on loopback for the tests: in a thread, or as the command."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager

import anthropic
import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from apollia_core import Runtime
from apollia_core.serve import Settings
from apollia_core.serve.server import Server, bind

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
COMMAND = [sys.executable, "-m", "apollia_core", "serve"]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def head(length, *lines):
    framing = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    return "\r\n".join([f"POST {CHAT} HTTP/1.1", "Host: localhost", framing, *lines, "", ""]).encode()


def raw_request(*lines, **fields):
    body = json.dumps({"messages": HI} | fields).encode()
    return head(len(body), *lines) + body


class Client:
    def __init__(self, url, key=None):
        self.url, self.port = url, int(url.rpartition(":")[2])
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx2.Client(base_url=url, headers=headers, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=key or "none",
            max_retries=0,
            http_client=self.http,
            _strict_response_validation=True,
        )

    @property
    def anthropic(self):
        return anthropic.Anthropic(
            base_url=self.url,
            api_key="none",
            max_retries=0,
            http_client=self.http,
            _strict_response_validation=True,
        )

    def post(self, headers=None, **fields):
        return self.http.post(CHAT, json={"messages": HI} | fields, headers=headers)

    def chat(self, **fields):
        return self.openai.chat.completions.create(**{"model": "local", "messages": HI} | fields)

    def send(self, data):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(data)
        return connection

    def samples(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return [sample.value for sample in samples if labels.items() <= sample.labels.items()]

    def metric(self, name, **labels):
        return sum(self.samples(name, **labels))

    def is_idle(self):
        return self.samples("apollia_http_requests_in_flight") == [0] and not any(
            self.samples("apollia_active_requests")
        )


@contextmanager
def in_thread(backend, **options):
    with Runtime(backends={"local": backend}) as runtime, serving(runtime, **options) as client:
        yield client


@contextmanager
def serving(runtime, **options):
    settings, ready = Settings(**options), Future()
    with bind("127.0.0.1", 0, settings) as listener:
        server = Server(runtime, settings, drain_secs=1, on_ready=ready.set_result)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        client = Client(ready.result(60), settings.api_key)
        try:
            with client.http:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def as_command(model, *options, key=""):
    """The client also has `process`, and `output()`: what the command has written."""
    with tempfile.NamedTemporaryFile("w+") as log:
        command = [*COMMAND, "--model", model, "--port", "0", *options]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"APOLLIA_API_KEY": key})

        def output():
            with open(log.name) as written:
                return written.read()

        def address():
            assert process.poll() is None, output()
            return re.search(r" at (http://\S+)/v1", output())

        try:
            client = Client(until(address, 300)[1], key.strip())
            client.process, client.output = process, output
            with client.http:
                yield client
        finally:
            process.kill()
            process.wait()
