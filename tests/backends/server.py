"""A loopback server that plays a provider's wire format, and the ways in which it fails."""

import json
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from apollia_core.backends import Anthropic, Ollama, OpenAI, Vertex
from tests.backends import formats
from tests.backends.formats import Reply

KEY = "sk-test-4f9a1c7e2b6d8035"
PROVIDERS = {
    "anthropic": (formats.Messages(), Anthropic, "claude-sonnet-5-6", "", {}),
    "openai": (formats.Responses(), OpenAI, "gpt-6-sol", "/v1", {"api": "responses"}),
    "openai-chat": (formats.Chat(), OpenAI, "gpt-4o", "/v1", {}),
    "vertex": (formats.Gemini(), Vertex, "gemini-3.6-flash", "", {"project": "parcels"}),
    "ollama": (formats.OllamaChat(), Ollama, "qwen3", "", {}),
}


@dataclass
class Status:
    """An HTTP error."""

    code: int
    message: str = "Something went wrong."
    headers: dict = field(default_factory=lambda: {"retry-after": "0"})


@dataclass
class Broken:
    """A 200 stream that ends in an "error" event, a "cut", an early "end", a "stall" or "garbage"."""

    how: str
    after_text: bool = False
    message: str = "Overloaded"
    status: int = 503


@dataclass
class Raw:
    """Bytes served as they are."""

    body: bytes
    content_type: str
    code: int = 200


class Provider(ThreadingHTTPServer):
    """Answers from `script`, and with a plain `Reply` once that runs out."""

    request_queue_size = 512

    def __init__(self, name):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.name = name
        self.format = PROVIDERS[name][0]
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = deque()
        self.bodies, self.headers, self.paths, self.faults, self.connections = [], [], [], [], []
        self.checks = True
        self.hung_up = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def backend(self, model=None, **options):
        _, kind, usual_model, path, own = PROVIDERS[self.name]
        if kind is OpenAI:  # It stands for a gateway to OpenAI, and so has OpenAI's prices.
            own = own | {"api_key_env": "OPENAI_API_KEY"} if "api_key" not in options else own
        return kind(model or usual_model, **{"base_url": self.url + path, "api_key": KEY} | own | options)

    def play(self, *steps):
        self.script.extend(steps)

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()
        if self.faults:
            raise self.faults[0]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.append(self.client_address)
        with suppress(ConnectionError):
            super().handle()
        self.server.hung_up.set()

    def log_message(self, *args):
        pass

    def do_GET(self):
        self.server.headers.append(self.headers)
        self._send_raw(self.server.script.popleft())

    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.headers.get_content_type() == "application/json":
            body = json.loads(body)
        server.bodies.append(body)
        server.headers.append(self.headers)
        server.paths.append(self.path)
        try:
            self._answer(body, server.script.popleft() if server.script else Reply())
        except ConnectionError:
            raise
        except Exception as fault:
            server.faults.append(fault)
            self.close_connection = True

    def _answer(self, body, step):
        form = self.server.format
        embeds = "embed" in self.path
        if self.server.checks and not embeds:
            form.check_request(self.path, body)
        if isinstance(step, Raw):
            self._send_raw(step)
        elif isinstance(step, Status):
            self._send_json(form.error(step.code, step.message), step.code, step.headers)
        elif embeds:
            self._send_json(form.embeddings(self.path, body))
        elif isinstance(step, Broken):
            self._break(step)
        else:
            events = list(form.events(step))
            for event in events if self.server.checks else ():
                form.check_event(event)
            self._start_stream()
            self._write(*map(form.frame, events), form.ending)
            self.wfile.write(b"0\r\n\r\n")

    def _break(self, step):
        form = self.server.format
        frames = [form.frame(event) for event in form.events(Reply("Hello there"))]
        first_text = next(index for index, frame in enumerate(frames) if "Hello" in frame)
        self._start_stream()
        self._write(*frames[: first_text + step.after_text])
        if step.how == "error":
            self._write(form.frame(form.stream_error(step.status, step.message)))
        elif step.how == "garbage":
            self._write("data: <html>\n\n")
        elif step.how == "stall":
            self.rfile.read(1)  # Until the client hangs up.
        if step.how in ("cut", "stall"):
            self.close_connection = True
        else:
            self.wfile.write(b"0\r\n\r\n")

    def _start_stream(self):
        self.send_response(200)
        self.send_header("content-type", self.server.format.content_type)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()

    def _write(self, *frames):
        for frame in frames:
            for part in filter(None, formats.halves(frame.encode())):  # Chunks need not end where events do.
                self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))

    def _send_json(self, value, code=200, headers=None):
        self._send_raw(Raw(json.dumps(value).encode(), "application/json", code), headers)

    def _send_raw(self, raw, headers=None):
        self.send_response(raw.code)
        for name, value in {
            "content-type": raw.content_type,
            "content-length": len(raw.body),
            **(headers or {}),
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(raw.body)
