"""`schema=` on messy invoices and letters: with no hint, and with the schema pasted into the prompt."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import partial

import click

from apollia_core.bench.report.results import OURS, Metric, Report
from apollia_core.bench.running.replies import Question, ask, code_digest, kept_replies, key_of
from apollia_core.bench.workloads.documents import INSTRUCTION, Document, documents
from apollia_core.models import resolve
from apollia_core.runtime import Runtime

ARMS = {"ours": OURS, "pasted": "the schema pasted in", "unseen": "the schema not shown"}
OPTIONS = [
    click.Option(
        ["--arm", "arms"],
        type=click.Choice(list(ARMS)),
        multiple=True,
        default=["ours", "pasted"],
        show_default=True,
    ),
    click.Option(["--tuning"], is_flag=True, help="Take the documents that are not scored."),
]

RIGHT = Metric("right fields")
FIELDS = Metric("of")
FOREIGN = Metric("dates that are not in the document")
CUT_OFF = Metric("replies cut off")


def run(report: Report, arms: Sequence[str], tuning: bool) -> None:
    chosen = documents(tuning=tuning)[: 4 if report.settings.quick else None]
    model = resolve(report.settings.model, progress=True)
    start = partial(Runtime, model, threads=report.settings.threads)
    for arm in arms:
        questions = {document.id: _question(document, arm) for document in chosen}
        replies = kept_replies(report, ARMS[arm], key_of(model, arm, code_digest()), questions, start, 8)
        values = [
            (d, json.loads(r["text"])) for d, r in zip(chosen, replies, strict=True) if not r["cut_off"]
        ]
        foreign = [
            f"{date} in {document.id}" for document, value in values for date in document.foreign_dates(value)
        ]
        if foreign:
            report.note(f"{ARMS[arm]}: {', '.join(foreign)}")
        sample = {
            RIGHT: sum(document.right_fields(value) for document, value in values),
            FIELDS: sum(len(document.schema.model_fields) for document in chosen),
            FOREIGN: len(foreign),
            CUT_OFF: len(chosen) - len(values),
        }
        report.add(f"{len(chosen)} documents, {report.settings.model}", ARMS[arm], sample)


def _question(document: Document, arm: str) -> Question:
    system = INSTRUCTION
    if arm == "pasted":
        system += (
            f"\n\nReply with JSON matching this schema:\n{json.dumps(document.schema.model_json_schema())}"
        )
    messages = [{"role": "system", "content": system}, {"role": "user", "content": document.text}]
    return partial(ask, messages, {"schema": document.schema, "describe_schema": arm == "ours"})
