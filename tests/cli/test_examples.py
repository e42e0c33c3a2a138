"""The examples, run as a user runs them, on small models."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(tool_model, tmp_path):
    def run(name, *arguments, model=tool_model, typed=""):
        command = [sys.executable, EXAMPLES / name, *arguments, "--model", model]
        done = subprocess.run(command, cwd=tmp_path, input=typed, capture_output=True, text=True, timeout=300)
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


def test_support(example, tmp_path):
    assert "Run refund_order {'order_id': 'A-18'}?" in example("support.py", "Refund A-18.", typed="y\n")
    assert "Order A-18 is refunded." in (tmp_path / "support.json").read_text()
    assert "Lyon" in example("support.py", "Where is order A-17?")


def test_extract(example, tmp_path):
    (tmp_path / "a.txt").write_text("Invoice from Moulin SA, 15/03/2025.\r\nTo pay: 120.50 EUR", "utf-8-sig")
    (tmp_path / "b.txt").write_text("Harbour Tools Ltd\nDate: 2 June 2026\nTotal due: $48")
    rows = list(map(json.loads, example("extract.py", "a.txt", "b.txt").splitlines()))
    assert [(row["issued"], row["total"]) for row in rows] == [("2025-03-15", 120.5), ("2026-06-02", 48)]


def test_ask_folder(example, tmp_path):
    (tmp_path / "hours.txt").write_text("The shop opens at nine, from Monday to Friday.")
    (tmp_path / "policy.md").write_text("# Refunds\n\nRefunds are paid within 23 days.")
    answer, source = example("ask_folder.py", ".", "When are refunds paid?").splitlines()
    assert "23" in answer and source == "Source: policy.md, from line 1"
