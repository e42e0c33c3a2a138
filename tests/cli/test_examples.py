"""The examples, run as a user runs them, on small models."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(tool_model, tmp_path):
    def run(name, *arguments, model=tool_model):
        command = [sys.executable, EXAMPLES / name, *arguments, "--model", model]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_delivery(example):
    tools = runpy.run_path(EXAMPLES / "delivery.py")
    status = tools["track_parcel"](**tools["get_tracking_code"]("B-204"))
    assert status["city"] in example("delivery.py", "B-204").rpartition("result: ")[2].partition("\n")[2]


@pytest.mark.skipif(not shutil.which("npx"), reason="the filesystem server needs Node.js")
def test_mcp_files(example):
    assert "  read_text_file {'path': " in example("mcp_files.py")


def test_notebook(example, chat_model):
    assert example("notebook.py", "My locker is number 48.", model=chat_model) == "Noted.\n"
    assert "48" in example("notebook.py", "What is the number of my locker?", model=chat_model)
