"""Other people's programs against the server. `make programs` installs them, and cuts off the network."""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest

from apollia_core import Runtime, ToolCall
from apollia_core.testing import ScriptedBackend
from tests.serve.servers import in_thread, serving

PROGRAMS = Path(os.environ["PROGRAMS"])
assert [name for _, name in socket.if_nameindex()] == ["lo"], "these programs call home: use `make programs`"
SETTINGS = (Path(__file__).parents[2] / "docs/server.md").read_text()

LITELLM = """
import json, litellm
def ask(messages, limit=100):
    schema = {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"]}
    tool = {"name": "get_delivery_status", "description": "Say where an order is.", "parameters": schema}
    tools = [{"type": "function", "function": tool}]
    chunks = litellm.completion("gpt-4o", messages, tools=tools, temperature=0, max_tokens=limit, stream=True)
    return litellm.stream_chunk_builder(list(chunks)).choices[0]
asked = [{"role": "user", "content": "Where is order A-17?"}]
reply = ask(asked).message
assert json.loads(reply.tool_calls[0].function.arguments) == {"order_id": "A-17"}
result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "It is in Lyon."}
assert "Lyon" in ask([*asked, reply, result]).message.content
cut = ask(asked, 20)
assert cut.finish_reason == "length" and "(cut off)" in cut.message.tool_calls[0].function.arguments
try:
    ask([{"role": "user", "content": "word " * 3000}])
except litellm.ContextWindowExceededError:
    print("passed")
"""


def run(command, home, **variables):
    environment = {"HOME": str(home), "PATH": os.environ["PATH"], **variables}
    done = subprocess.run(
        command,
        env=environment,
        cwd=home,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def documented(language, server):
    """The settings that the manual gives."""
    return (
        SETTINGS.partition(f"```{language}\n")[2]
        .partition("```")[0]
        .replace("http://localhost:8000", server.url)
    )


def test_litellm(tool_model, tmp_path):
    with Runtime(tool_model, context_length=2048) as runtime, serving(runtime) as server:
        variables = {
            "OPENAI_BASE_URL": f"{server.url}/v1",
            "OPENAI_API_KEY": "none",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        }
        assert "passed" in run([PROGRAMS / "bin/python", "-c", LITELLM], tmp_path, **variables)


class Model(ScriptedBackend):
    """Makes one call, and then repeats its result."""

    def __init__(self, call):
        super().__init__([])
        self.call = call

    def generate(self, request):
        last = request.messages[-1]
        reply = (
            f"It said: {last['content']}"
            if last["role"] == "tool"
            else self.call
            if request.tools
            else "A title"
        )
        return ScriptedBackend([reply]).generate(request)


@pytest.fixture
def home(tmp_path):
    (tmp_path / "note.txt").write_text("The parcel is in Lyon.")
    return tmp_path


def test_codex(home):
    with in_thread(Model(ToolCall("call_1", "exec_command", {"cmd": "cat note.txt"}))) as server:
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(documented("toml", server))
        command = [PROGRAMS / "node_modules/.bin/codex", "exec", "--skip-git-repo-check", "Read note.txt."]
        assert "The parcel is in Lyon." in run(command, home)


def test_opencode(home):
    with in_thread(Model(ToolCall("call_1", "read", {"filePath": str(home / "note.txt")}))) as server:
        (home / "opencode.json").write_text(json.dumps(json.loads(documented("json", server))))
        program = min(
            PROGRAMS.glob("node_modules/opencode-linux-*/bin/opencode"), key=lambda path: len(str(path))
        )
        assert "The parcel is in Lyon." in run([program, "run", "Read note.txt."], home)
