"""Cases of the Berkeley Function Calling Leaderboard (Gorilla project, Apache 2.0), from its wheel."""

from __future__ import annotations

import json
import random
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from apollia_core.bench.report.record import cache_folder, write_json
from apollia_core.bench.report.results import Skipped
from apollia_core.types import JsonSchema, Message

VERSION = "2026.3.23"
CATEGORIES = ("simple_python", "multiple", "parallel", "irrelevance")
SAMPLE_SIZE = 150
_SEED = 0
_JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


@dataclass(frozen=True, slots=True)
class Case:
    id: str
    category: str
    messages: list[Message]
    tools: list[dict[str, Any]]  # {name, description, parameters}, in JSON Schema
    # One {tool: {argument: accepted values}} for each call. A value of "" makes the argument optional.
    answers: list[dict[str, dict[str, list[Any]]]]


def sample(count: int = SAMPLE_SIZE) -> list[Case]:
    """The cases that results are reported on."""
    return _shuffled()[: min(count, SAMPLE_SIZE)]


def tuning_cases(count: int) -> list[Case]:
    """Cases outside the sample, on which prompts may be tuned."""
    return _shuffled()[SAMPLE_SIZE : SAMPLE_SIZE + count]


def _shuffled() -> list[Case]:
    cached = cache_folder() / f"bfcl-{VERSION}.json"
    if not cached.exists():
        write_json(cached, _download())
    data = json.loads(cached.read_bytes())
    answers = {row["id"]: row["ground_truth"] for row in data["answers"]}
    cases = [
        Case(
            row["id"],
            row["id"].rpartition("_")[0],
            row["question"][0],
            [tool | {"parameters": _json_schema(tool["parameters"])} for tool in row["function"]],
            answers.get(row["id"], []),
        )
        for row in data["questions"]
    ]
    random.Random(_SEED).shuffle(cases)
    return cases


def _json_schema(schema: dict[str, Any]) -> JsonSchema:
    """BFCL names types as Python does."""
    schema = schema | {"type": _JSON_TYPES.get(schema["type"], schema["type"])}
    if "properties" in schema:
        schema["properties"] = {name: _json_schema(value) for name, value in schema["properties"].items()}
    if "items" in schema:
        schema["items"] = _json_schema(schema["items"])
    return schema


def _download() -> dict[str, list[Any]]:
    """The wheel is read, never installed: it depends on most of the machine-learning world."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "pip",
            "download",
            "--no-deps",
            "--only-binary=:all:",
            "-d",
            folder,
            f"bfcl-eval=={VERSION}",
        ]
        pip = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
        if pip.returncode:
            raise Skipped(f"cannot download bfcl-eval {VERSION}: {pip.stderr.strip()[-400:]}")
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:

            def rows(name: str) -> list[Any]:
                return [json.loads(line) for line in wheel.read(f"bfcl_eval/data/{name}").splitlines()]

            answered = [category for category in CATEGORIES if category != "irrelevance"]
            return {
                "questions": [row for name in CATEGORIES for row in rows(f"BFCL_v4_{name}.json")],
                "answers": [row for name in answered for row in rows(f"possible_answer/BFCL_v4_{name}.json")],
            }
