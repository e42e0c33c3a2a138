import json
import os
import pty
import re
import select
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from PIL import Image

from apollia_core import ToolCall
from apollia_core.cli import main
from apollia_core.cli.escaping import printable
from apollia_core.runtime import Runtime
from apollia_core.testing import ScriptedBackend

SHOP = Path(__file__).parents[1] / "harness" / "shop_server.py"
TOOLS = '''
import asyncio
from os.path import join
from apollia_core import tool

def colour(name: str):
    """Paint a word."""
    return "\\x1b[31m[bold]" + name

async def stall():
    await asyncio.sleep(60)

@tool(dangerous=True)
def erase():
    return "all gone"

def _private(): ...
'''


@pytest.fixture
def scripted(monkeypatch, tmp_path):
    """Runs a command whose model is a script, in a folder that holds tools.py."""
    monkeypatch.chdir(tmp_path)
    Path("tools.py").write_text(TOOLS, "utf-8-sig", newline="\r\n")
    Path("empty.toml").touch()

    def invoke(replies, *arguments, **options):
        backend = ScriptedBackend(replies)
        monkeypatch.setattr(
            "apollia_core.cli.session.Runtime", lambda *_, **__: Runtime(backends={"s": backend})
        )
        return CliRunner().invoke(main, [*arguments, "--config", "empty.toml"], **options), backend

    return invoke


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "apollia_core", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and "chat" in done.stdout
    assert not imported & {"pydantic", "numpy", "rich", "anyio", "llama_cpp", "huggingface_hub"}


def test_pull_prints_the_path_alone(chat_model):
    result = CliRunner().invoke(main, ["pull", "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"])
    assert (result.exit_code, result.stdout) == (0, f"{chat_model}\n")


def test_a_missing_model_is_one_line_and_no_trace(tmp_path):
    result = CliRunner().invoke(main, ["run", "-m", str(tmp_path / "none.gguf"), "Hi"])
    assert result.exit_code == 1 and result.stderr.startswith("Error: ") and "none.gguf" in result.stderr


def test_run_streams_a_real_answer(chat_model):
    options = ["-m", str(chat_model), "--temperature", "0", "--max-tokens", "12"]
    result = CliRunner().invoke(main, ["run", *options], input="What is the capital of France?")
    assert result.exit_code == 0 and "Paris" in result.stdout
    assert "tokens/s" in result.stderr


def test_run_shows_calls_apart_and_escapes_controls(scripted):
    replies = [ToolCall("1", "colour", {"name": "sky"}), "Done\x1b[2J\x07."]
    result, backend = scripted(replies, "run", "Paint.", "--tools", "tools.py", "--memory", "m.db")
    assert result.stdout == "Done\\x1b[2J\\x07.\n"
    assert '→ colour(name="sky")' in result.stderr and "\\x1b[31m[bold]sky" in result.stderr
    assert [t.name for t in backend.requests[0].tools] == ["colour", "stall", "erase", "remember", "search"]


def test_standard_input_is_read_as_windows_saves_it_and_up_to_a_limit(scripted, monkeypatch):
    _, backend = scripted(["Yes."], "run", input="\ufeffUn café ?\r\nMerci.".encode())
    assert backend.requests[0].messages[-1]["content"] == "Un café ?\nMerci."
    monkeypatch.setattr("apollia_core.schemas.limits.MAX_PROMPT_CHARACTERS", 10)
    result, backend = scripted([], "run", input="x" * 11)
    assert result.exit_code == 1 and "more than 10 characters" in result.stderr and not backend.requests


def test_piped_text_joins_the_question(scripted):
    _, backend = scripted(["Yes."], "run", "Is", "it French?", input="Un café.\n")
    assert backend.requests[0].messages[-1]["content"] == "Un café.\n\nIs it French?"


def test_the_model_may_be_an_argument_and_the_prompt_can_be_shown(chat_model):
    options = ["--temperature", "0", "--max-tokens", "12", "--show-prompt", "--no-think"]
    result = CliRunner().invoke(main, ["run", str(chat_model), "What is the capital of France?", *options])
    assert (
        "Paris" in result.stdout
        and "<|im_start|>user\nWhat is the capital of France?<|im_end|>" in result.stderr
    )


def test_flags_for_thinking_a_schema_and_images(scripted):
    Image.new("RGB", (2, 2)).save("a.png")
    Path("schema.json").write_text('{"type": "object", "required": ["n"]}', "utf-8-sig")
    result, backend = scripted(
        ["{}", '{"n": 1}'], "run", "Count.", "--schema", "schema.json", "--think", "-i", "a.png"
    )
    assert (result.stdout, backend.requests[0].thinking) == ('{"n": 1}\n', True)
    assert [block["type"] for block in backend.requests[0].messages[1]["content"]] == ["image", "text"]
    assert "not valid JSON" in scripted([], "run", "Count.", "--schema", "{")[0].stderr


def test_chat_refuses_unknown_commands_and_saves_and_resumes(scripted):
    lines = '/byee\n/save tools.py\n"""One\n\n two"""\n/etc/hosts is?\n/save a.json\n/bye\nunread\n'
    result, backend = scripted(["A.", "B."], "chat", "--session", "b.json", input=lines)
    assert "/byee is not a command" in result.stderr and "def colour" in Path("tools.py").read_text()
    assert [request.messages[-1]["content"] for request in backend.requests] == [
        "One\n\n two",
        "/etc/hosts is?",
    ]
    for arguments, lines in ((["--session", "b.json"], "More\n"), ([], "/load a.json\nMore\n")):
        assert len(scripted(["C."], "chat", *arguments, input=lines)[1].requests[0].messages) == 6


def test_version_list_and_show(tool_model, embedding_model):
    def output(*arguments):
        return CliRunner().invoke(main, arguments, catch_exceptions=False).stdout

    assert re.fullmatch(r"apollia-core \d+\.\d+\.\S+\n", output("--version"))
    assert re.search(r"ibm-granite/granite-4.0-350m:Q8_0 +379 MB", output("list"))
    shown = dict(line.split(None, 1) for line in output("show", str(tool_model)).splitlines())
    assert (shown["dialect"], shown["context"], "Q8_0" in shown["kernels"]) == (
        "hermes",
        "32,768 tokens",
        True,
    )
    assert "top_k 40" in shown["sampling"] and "dimensions    384" in output("show", str(embedding_model))


def test_printable_keeps_text_and_layout():
    assert printable("é北🙂\tx\r\n\x9b\u202e\x00") == "é北🙂\tx\n\\x9b\\u202e\\x00"


def test_chat_keeps_history_survives_an_error_and_uses_mcp(scripted):
    Path("mcp.json").write_text(
        json.dumps({"mcpServers": {"shop": {"command": sys.executable, "args": [str(SHOP)]}}})
    )
    replies = [ToolCall("1", "stock_count", {"item": "tea"}), "Three.", OSError("cable"), "Yes.", "Hello."]
    lines = "Tea?\nSure?\nSure?\n/clear\nHi\n/exit\nunread\n"
    result, backend = scripted(replies, "chat", "--mcp", "mcp.json", input=lines)
    assert (result.exit_code, result.stdout) == (0, "Three.\nYes.\nHello.\n")
    assert '{"tea": 3}' in result.stderr and "OSError: cable" in result.stderr
    assert [len(request.messages) for request in backend.requests] == [2, 4, 6, 6, 2]


def test_chat_runs_an_agent_class(scripted):
    notebook = Path(__file__).parents[2] / "examples" / "notebook.py"
    lines = "My locker is 48.\nWhich locker?\n"
    result, backend = scripted(["48."], "chat", "--agent", str(notebook), "--memory", "m.db", input=lines)
    assert result.stdout == "Noted.\n48.\n"
    assert "My locker is 48." in backend.requests[0].messages[0]["content"]


CHAT = """
import fcntl, signal, termios
from apollia_core import Runtime, ToolCall
from apollia_core.cli import main, session
from apollia_core.testing import ScriptedBackend

fcntl.ioctl(0, termios.TIOCSCTTY)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
erase = ToolCall("2", "erase", {})
backend = ScriptedBackend([ToolCall("1", "stall", {}), erase, erase, "Still here.", "Pasted.", "Typed."])
session.Runtime = lambda *_, **__: Runtime(backends={"s": backend})
main(["chat", "--config", "empty.toml", "--tools", "tools.py"], standalone_mode=False)
assert [request.messages[-1]["content"] for request in backend.requests[-2:]] == ["a\\nb\\nc", "d\\ne"]
"""


@pytest.mark.usefixtures("scripted")
def test_in_a_terminal_ctrl_c_stops_the_turn_and_a_paste_is_one_message(monkeypatch):
    monkeypatch.setenv("APOLLIA_CACHE", "cache")
    terminal, child_side = pty.openpty()
    ends = dict.fromkeys(["stdin", "stdout", "stderr"], child_side)
    process = subprocess.Popen([sys.executable, "-c", CHAT], start_new_session=True, **ends)
    screen = b""

    def after(expected, keys):
        nonlocal screen
        while expected not in screen:
            assert select.select([terminal], [], [], 20)[0], screen
            screen += os.read(terminal, 4096)
        screen = screen.partition(expected)[2]
        time.sleep(0.2)  # A signal that comes between a prompt and its wait for a key is missed.
        os.write(terminal, keys)

    try:
        after(b">", b"Wait.\n")
        after(b"stall()", b"\x03")  # in a tool
        after(b">", b"\x03")  # at the prompt
        after(b">", b"Erase.\n")
        after(b"[y/N]", b"\x03")  # at a question
        after(b"Interrupted", b"Erase.\n")
        after(b"[y/N]", b"y\n")
        after(b"all gone", b"")
        after(b"Still here.", b"")
        after(b">", b"\x1b[200~a\rb\rc\x1b[201~\r")  # as terminals mark a paste
        after(b"Pasted.", b"")
        after(b">", b"d\re\r")  # and as some do not
        after(b"Typed.", b"")
        after(b">", b"\x04")
        assert process.wait(30) == 0
    finally:
        process.kill()
        os.close(terminal)
        os.close(child_side)
