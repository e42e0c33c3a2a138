"""Replies that are kept on disk, so that an interrupted run resumes and an unchanged arm is not run again."""

from __future__ import annotations

import hashlib
import importlib.metadata
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

import anyio

import apollia_core
from apollia_core.bench.report.record import cache_folder, write_json
from apollia_core.bench.report.results import Report
from apollia_core.errors import IncompleteOutput
from apollia_core.llm.proxy import LlmProxy
from apollia_core.runtime import Runtime
from apollia_core.types import Message

MAX_TOKENS = 512
_DECIDING_PACKAGES = (
    "backends/local.py",
    "engine",
    "grammar",
    "libllama",
    "llm",
    "prompting",
    "schemas",
    "streaming",
    "toolcalls",
)


class Reply(TypedDict):
    calls: list[tuple[str, dict[str, Any]]]
    broken_calls: int  # finished, but not usable as a call
    cut_off: bool
    text: str


Question: TypeAlias = Callable[[LlmProxy], Awaitable[Reply]]


async def ask(messages: Sequence[Message], options: Mapping[str, Any], llm: LlmProxy) -> Reply:
    """One greedy reply, with no reasoning."""
    try:
        response = await llm.complete(
            messages, temperature=0, max_tokens=MAX_TOKENS, thinking=False, **options
        )
    except IncompleteOutput as error:
        response = error.response
    cut_off = response.stop_reason == "max_tokens"
    return Reply(
        calls=[(call.name, call.arguments) for call in response.tool_calls],
        broken_calls=max(len(response.malformed_calls) - cut_off, 0),
        cut_off=cut_off,
        text=response.content + "".join(call.text for call in response.malformed_calls),
    )


def kept_replies(
    report: Report,
    arm: str,
    key: str,
    questions: Mapping[str, Question],
    start: Callable[[], AbstractContextManager[Runtime]],
    in_flight: int,
) -> list[Reply]:
    """`key` stands for all that the replies depend on. A runtime is started only if some are missing."""
    path = cache_folder() / f"{report.suite}-{key}.json"
    replies: dict[str, Reply] = json.loads(path.read_bytes()) if path.exists() else {}
    missing = [name for name in questions if name not in replies]
    report.note(f"{arm}: {len(questions) - len(missing)} replies were already in {path.name}")
    report.on_progress(f"{report.suite}: replies are kept in {path}")
    pending = iter(missing)

    async def work(llm: LlmProxy) -> None:
        for name in pending:
            replies[name] = await questions[name](llm)
            write_json(path, replies)
            if (done := len(replies.keys() & questions.keys())) % 10 == 0:
                report.on_progress(f"{report.suite}, {arm}: {done} of {len(questions)}")

    async def ask_all(llm: LlmProxy) -> None:
        async with anyio.create_task_group() as workers:
            for _ in range(in_flight):
                workers.start_soon(work, llm)

    if missing:
        with start() as runtime:
            anyio.run(ask_all, runtime.llm)
    kept: list[Reply] = json.loads(json.dumps([replies[name] for name in questions]))  # the same, old or new
    return kept


def code_digest() -> str:
    """Changes whenever code that can change one of our replies does."""
    digest = hashlib.sha256()
    root = Path(apollia_core.__file__).parent
    for path in sorted(root.rglob("*")):
        if path.suffix in (".py", ".so", ".pyd") and str(path.relative_to(root)).startswith(
            _DECIDING_PACKAGES
        ):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def key_of(model: Path, *recipe: object) -> str:
    with model.open("rb") as file:
        weights = hashlib.file_digest(file, "sha256").hexdigest()
    versions = [importlib.metadata.version(name) for name in ("llama-cpp-python", "llguidance")]
    return hashlib.sha256(repr([weights, versions, MAX_TOKENS, *recipe]).encode()).hexdigest()[:16]
