"""The contract against real servers and a real model: `pytest tests/backends/real_servers.py`.

`ollama` and `llama-server` must be on the PATH. Both are started here, on loopback, with nothing shared.
"""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx2
import psutil
import pytest

from apollia_core import Runtime
from apollia_core.backends import Anthropic, Ollama, OpenAI
from apollia_core.errors import ContextOverflow
from apollia_core.machine import default_threads
from apollia_core.models import resolve
from tests.backends.contract import Contract, Subject

CONTEXT = 2048

# SmolLM2's own template knows no tools, and neither server makes up a prompt for them.
TOOLS = 'Call a tool with <tool_call>\n{"name": ..., "arguments": ...}\n</tool_call>. The tools:\n'
JINJA_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n" + TOOLS + "{% for t in tools %}{{ t | tojson }}\n{% endfor %}"
    "<|im_end|>\n{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
GO_TEMPLATE = (
    "{{ if .Tools }}<|im_start|>system\n" + TOOLS + "{{ range .Tools }}{{ . }}\n{{ end }}"
    "<|im_end|>\n{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}"
    "{{ if .ToolCalls }}{{ range .ToolCalls }}<tool_call>\n"
    '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}\n</tool_call>'
    "{{ end }}{{ end }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command, ready_url, folder, env=None):
    with (folder / "log").open("w") as log:
        server = psutil.Popen(command, env=env, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 60
        while True:
            assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
            with suppress(httpx2.TransportError):
                if httpx2.get(ready_url, trust_env=False).is_success:
                    break
            time.sleep(0.1)
        yield server
    finally:
        for process in (*server.children(recursive=True), server):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()


def uses_no_cpu(server):
    def spent():
        return sum(process.cpu_times().user for process in (server, *server.children(recursive=True)))

    before = spent()
    time.sleep(0.3)
    return spent() - before < 0.03


@pytest.fixture(scope="module")
def model():
    return resolve(os.environ.get("APOLLIA_TEST_MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0"))


@pytest.fixture(scope="module")
def llama_server(model, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("llama-server"), free_port()
    url = f"http://127.0.0.1:{port}"
    (folder / "chat.jinja").write_text(JINJA_TEMPLATE)
    options = f"--offline --host 127.0.0.1 --port {port} -c {CONTEXT} -np 1 -t {default_threads()} --jinja"
    command = ["llama-server", "-m", model, "--chat-template-file", folder / "chat.jinja", *options.split()]
    with serving(command, f"{url}/health", folder):
        yield url


@pytest.fixture(scope="module")
def ollama(model, embedding_model, tmp_path_factory):
    folder, host = tmp_path_factory.mktemp("ollama"), f"127.0.0.1:{free_port()}"
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    threads = f"PARAMETER num_thread {default_threads()}\n"
    definitions = {
        "chat": f'FROM {model}\n{threads}TEMPLATE """{GO_TEMPLATE}"""\n',
        "embed": f"FROM {embedding_model}\n{threads}",
    }
    with serving(["ollama", "serve"], f"http://{host}", folder, env) as server:
        for name, definition in definitions.items():
            (folder / name).write_text(definition)
            subprocess.run(["ollama", "create", name, "-f", folder / name], env=env, check=True)
        yield f"http://{host}", server, folder


class TestLlamaServer(Contract):
    @pytest.fixture(params=["chat", "anthropic"])
    def subject(self, llama_server, request):
        options = {"api_key": "unused", "context_length": CONTEXT}
        if request.param == "anthropic":
            backend = Anthropic("smollm2", base_url=llama_server, llama_cpp_extensions=True, **options)
        else:
            backend = OpenAI("smollm2", base_url=f"{llama_server}/v1", **options)

        def is_idle():
            return not httpx2.get(f"{llama_server}/slots", trust_env=False).json()[0]["is_processing"]

        with Runtime(backends={"llama-server": backend}) as runtime:
            yield Subject(runtime, is_idle)


class TestOllama(Contract):
    @pytest.fixture
    def subject(self, ollama):
        url, server, _ = ollama
        backend = Ollama("chat", base_url=url, context_length=CONTEXT, embedding_model="embed")
        with Runtime(backends={"ollama": backend}) as runtime:
            yield Subject(runtime, lambda: uses_no_cpu(server))

    async def test_embeddings_are_never_truncated(self, subject):
        cat, kitten, tax = await subject.llm.embed_many(["A cat", "A kitten", "Income tax"], backend="ollama")
        assert cat @ kitten > cat @ tax
        with pytest.raises(ContextOverflow):
            await subject.llm.embed("word " * 1000, backend="ollama")


def test_a_model_of_ollamas_is_used_where_it_lies(ollama, monkeypatch):
    *_, home = ollama
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    assert resolve("chat").parent == home / ".ollama/models/blobs"
    with Runtime("chat:latest") as runtime:
        reply = runtime.blocking.chat("Be brief.", "What is the capital of France?", temperature=0)
    assert "Paris" in reply.content
