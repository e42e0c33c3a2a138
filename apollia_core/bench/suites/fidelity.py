"""Whether a reply that is valid with no grammar stays the same under ours. Greedy, and one at a time."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click
import jsonschema

from apollia_core.backends import OpenAI
from apollia_core.bench import contest, scoring
from apollia_core.bench.report.results import OURS, Metric, Report, Skipped
from apollia_core.bench.running.replies import Reply, ask, code_digest, kept_replies, key_of
from apollia_core.bench.running.server import HOST, free_port, serving
from apollia_core.bench.workloads import bfcl, hard_calls
from apollia_core.bench.workloads.bfcl_rules import is_right
from apollia_core.bench.workloads.documents import INSTRUCTION, documents
from apollia_core.machine import default_threads
from apollia_core.models import resolve
from apollia_core.runtime import Runtime
from apollia_core.types import JsonSchema, Message, Optimisations

OPTIONS = [
    click.Option(["--cases"], type=click.IntRange(0), help="Of BFCL.  [default: 150; 4 with --quick]"),
    click.Option(["--hard"], type=click.IntRange(0), help="Of our own calls.  [default: 24; 6 with --quick]"),
    click.Option(["--extractions"], type=click.IntRange(0), help="[default: 52; 4 with --quick]"),
    contest.LLAMA_SERVER,
]

FREE, SERVER = "no grammar", "llama-server"
VALID = Metric("valid with no grammar")
UNCHANGED = Metric("of them unchanged")
RIGHT = Metric("right")

_FILTERS = "Turn the request into search filters. Leave out those that it does not mention."


def run(
    report: Report, cases: int | None, hard: int | None, extractions: int | None, llama_server: Path | None
) -> None:
    defaults = (4, 6, 4) if report.settings.quick else (bfcl.SAMPLE_SIZE, 24, 52)
    cases, hard, extractions = (
        d if n is None else n for n, d in zip((cases, hard, extractions), defaults, strict=True)
    )
    calls = {case.id: case for case in bfcl.sample(cases) + hard_calls.cases()[:hard]}
    schemas = dict(list(_extractions())[:extractions])
    call_questions = {id: partial(ask, case.messages, {"tools": case.tools}) for id, case in calls.items()}
    questions = call_questions | {
        id: partial(ask, messages, {"schema": s}) for id, (messages, s) in schemas.items()
    }
    model, threads = resolve(report.settings.model, progress=True), report.settings.threads

    replies: dict[str, dict[str, Reply]] = {}
    for arm in (FREE, OURS):
        start = partial(Runtime, model, threads=threads, optimisations=Optimisations(grammars=arm == OURS))
        key = key_of(model, arm, bfcl.VERSION, code_digest())
        replies[arm] = dict(zip(questions, kept_replies(report, arm, key, questions, start, 1), strict=True))
    free, ours = replies[FREE], replies[OURS]
    valid = {
        "calls": [id for id, case in calls.items() if _is_valid_call(case, free[id])],
        "extractions": [id for id, (_, schema) in schemas.items() if _is_valid_value(schema, free[id])],
    }
    for kind, ids in valid.items():
        changed = [id for id in ids if _essence(free[id]) != _essence(ours[id])]
        report.add(
            f"{len(calls if kind == 'calls' else schemas)} {kind}",
            OURS,
            {VALID: len(ids), UNCHANGED: len(ids) - len(changed)},
        )
        for id in changed:
            report.note(f"{id} changed from {_essence(free[id])} to {_essence(ours[id])}")

    if report.settings.peers and calls:
        peer = partial(_llama_server, llama_server, model, threads or default_threads())
        answers = kept_replies(report, SERVER, key_of(model, SERVER, bfcl.VERSION), call_questions, peer, 1)
        replies[SERVER] = dict(zip(calls, answers, strict=True))
    for arm, given in replies.items() if calls else ():
        scores = scoring.score(list(calls.values()), [given[id] for id in calls])
        right = sum(is_right(case, given[id]["calls"]) for id, case in calls.items())
        sample = {m: scores[m] for m in (scoring.FITTING, scoring.CALLS, scoring.CUT_OFF) if m in scores}
        report.add(f"{len(calls)} calls, judged", arm, {RIGHT: right} | sample)


def _extractions() -> Iterator[tuple[str, tuple[list[Message], Any]]]:
    """Every fourth has 16 optional keys, for as long as those last."""
    homes = enumerate(hard_calls.HOMES)
    for number, document in enumerate(documents(), 1):
        yield document.id, (_messages(INSTRUCTION, document.text), document.schema)
        if number % 3 == 0 and (home := next(homes, None)):
            yield f"filters_{home[0]}", (_messages(_FILTERS, home[1][0]), hard_calls.HOME)


def _messages(system: str, user: str) -> list[Message]:
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


def _is_valid_call(case: bfcl.Case, reply: Reply) -> bool:
    """A reply in words is valid too."""
    is_whole = not (reply["cut_off"] or reply["broken_calls"]) and bool(
        reply["calls"] or reply["text"].strip()
    )
    return is_whole and all(scoring.fits(case, call) for call in reply["calls"])


def _is_valid_value(schema: Any, reply: Reply) -> bool:
    raw: JsonSchema = schema if isinstance(schema, dict) else schema.model_json_schema()
    try:
        jsonschema.validate(json.loads(reply["text"]), raw, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        return False
    return not reply["cut_off"]


def _essence(reply: Reply) -> str:
    """All that a caller gets, the order of keys included, bar whitespace at the ends."""
    return json.dumps([reply["text"].strip(), reply["calls"], reply["broken_calls"]], ensure_ascii=False)


@contextmanager
def _llama_server(program: Path | None, model: Path, threads: int) -> Iterator[Runtime]:
    """As its users run it: with its own template engine, grammar and parser."""
    if not (found := program or shutil.which("llama-server")):
        raise Skipped("llama-server was not found: see --llama-server")
    url = f"http://{HOST}:{(port := free_port())}"
    flags = f"--host {HOST} --port {port} --offline --jinja -np 1 -c 8192 -t {threads}".split()
    backend = OpenAI("model", base_url=f"{url}/v1", api_key="none", extra_body={"parallel_tool_calls": True})
    with (
        serving([found, "-m", model, *flags], f"{url}/health"),
        Runtime(backends={"peer": backend}) as runtime,
    ):
        yield runtime
