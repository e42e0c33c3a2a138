"""Tool calls on a seeded sample of the Berkeley Function Calling Leaderboard's cases.

Each reply is kept on disk under a key made of what it depends on, so an interrupted run resumes
and an unchanged arm is not run again.
"""

from __future__ import annotations

import dataclasses
import hashlib
import importlib.metadata
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import anyio
import click
import huggingface_hub
import jsonschema

import apollia_core
from apollia_core.bench.report.record import cache_folder, write_json
from apollia_core.bench.report.results import OURS, Metric, Report, Sample
from apollia_core.bench.workloads import bfcl
from apollia_core.bench.workloads.bfcl_rules import Call, is_right
from apollia_core.llm.proxy import LlmProxy
from apollia_core.models import resolve
from apollia_core.runtime import Runtime
from apollia_core.types import Optimisations

ARMS = {"ours": OURS, "plain": f"{OURS}, optimisations off", "card": "the model card's recipe"}
OPTIONS = [
    click.Option(
        ["--arm", "arms"],
        type=click.Choice(list(ARMS)),
        multiple=True,
        default=["ours", "card"],
        show_default=True,
        help="Ours; ours with every optimisation off; SmolLM2's model card. Repeat for several.",
    ),
    click.Option(["--cases"], type=click.IntRange(1), help="How many.  [default: 150; 16 with --quick]"),
    click.Option(["--tuning"], is_flag=True, help="Take cases from outside the reported sample."),
    click.Option(["--in-flight"], type=click.IntRange(1), default=8, show_default=True),
]

ACCURACY = Metric("accuracy", "%", "higher")
FITTING = Metric("finished calls that fit their schema", "%")
CALLS = Metric("finished calls")
CUT_OFF = Metric("replies cut off")

_MAX_TOKENS = 512
_CARD = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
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
    calls: list[Call]
    broken_calls: int  # finished, but not usable as a call
    cut_off: bool
    text: str


def run(report: Report, arms: Sequence[str], cases: int | None, tuning: bool, in_flight: int) -> None:
    count = cases or (16 if report.settings.quick else bfcl.SAMPLE_SIZE)
    chosen = bfcl.tuning_cases(count) if tuning else bfcl.sample(count)
    model = resolve(report.settings.model, progress=True)
    title = f"{len(chosen)} {'tuning ' if tuning else ''}cases, {report.settings.model}"
    for arm in arms:
        replies = anyio.run(_replies, report, model, arm, chosen, in_flight)
        report.add(title, ARMS[arm], score(chosen, replies))


def score(cases: Sequence[bfcl.Case], replies: Sequence[Reply]) -> Sample:
    pairs = list(zip(cases, replies, strict=True))

    def accuracy(categories: Sequence[str]) -> float:
        right = [is_right(case, reply["calls"]) for case, reply in pairs if case.category in categories]
        return 100 * sum(right) / len(right)

    sample = {ACCURACY: accuracy(bfcl.CATEGORIES)}
    for category in sorted({case.category for case in cases}):
        sample[Metric(category, "%")] = accuracy([category])
    finished = sum(len(reply["calls"]) + reply["broken_calls"] for reply in replies)
    if finished:
        fitting = sum(_fits(case, call) for case, reply in pairs for call in reply["calls"])
        sample[FITTING] = 100 * fitting / finished
    return sample | {CALLS: finished, CUT_OFF: sum(reply["cut_off"] for reply in replies)}


def _fits(case: bfcl.Case, call: Call) -> bool:
    name, arguments = call
    schemas = [tool["parameters"] for tool in case.tools if tool["name"] == name]
    return any(jsonschema.Draft202012Validator(schema).is_valid(arguments) for schema in schemas)


async def _replies(
    report: Report, model: Path, arm: str, cases: Sequence[bfcl.Case], in_flight: int
) -> list[Reply]:
    card_prompt = _card_prompt() if arm == "card" else ""
    path = cache_folder() / f"accuracy-{arm}-{_key(model, card_prompt or _code_digest())}.json"
    replies: dict[str, Reply] = json.loads(path.read_bytes()) if path.exists() else {}
    missing = [case for case in cases if case.id not in replies]
    report.note(f"{ARMS[arm]}: {len(cases) - len(missing)} replies were already in {path.name}")
    report.on_progress(f"accuracy: replies are kept in {path}")
    pending = iter(missing)

    async def work(llm: LlmProxy) -> None:
        for case in pending:
            replies[case.id] = await (
                _ask_as_card(llm, case, card_prompt) if card_prompt else _ask(llm, case)
            )
            write_json(path, replies)
            done = sum(case.id in replies for case in cases)
            if done % 10 == 0:
                report.on_progress(f"accuracy, {ARMS[arm]}: {done} of {len(cases)}")

    if missing:
        switches = Optimisations(
            **{switch.name: arm != "plain" for switch in dataclasses.fields(Optimisations)}
        )
        runtime = Runtime(model, threads=report.settings.threads, optimisations=switches)
        async with runtime, anyio.create_task_group() as workers:
            for _ in range(in_flight):
                workers.start_soon(work, runtime.llm)
    return [replies[case.id] for case in cases]


async def _ask(llm: LlmProxy, case: bfcl.Case) -> Reply:
    response = await llm.complete(case.messages, tools=case.tools, temperature=0, max_tokens=_MAX_TOKENS)
    cut_off = response.stop_reason == "max_tokens"
    return Reply(
        calls=[(call.name, call.arguments) for call in response.tool_calls],
        broken_calls=max(len(response.malformed_calls) - cut_off, 0),
        cut_off=cut_off,
        text=response.content + "".join(call.text for call in response.malformed_calls),
    )


async def _ask_as_card(llm: LlmProxy, case: bfcl.Case, prompt: str) -> Reply:
    # The card describes its tools with transformers' get_json_schema, which gives this shape.
    tools = json.dumps([{"type": "function", "function": tool} for tool in case.tools])
    system = {"role": "system", "content": prompt.replace("{{ tools }}", tools)}
    response = await llm.complete([system, *case.messages], temperature=0, max_tokens=_MAX_TOKENS)
    return read_as_card(response.content, cut_off=response.stop_reason == "max_tokens")


def read_as_card(text: str, *, cut_off: bool) -> Reply:
    """The first tagged block, as a JSON list of calls."""
    reply = Reply(calls=[], broken_calls=0, cut_off=cut_off, text=text)
    if block := re.search("<tool_call>(.*?)</tool_call>", text, re.DOTALL):
        try:
            reply["calls"] = [(call["name"], {**call["arguments"]}) for call in json.loads(block[1])]
        except (ValueError, KeyError, TypeError):
            reply["broken_calls"] = 1
    return reply


def _card_prompt() -> str:
    card = Path(huggingface_hub.hf_hub_download(_CARD, "README.md")).read_text(encoding="utf-8")
    prompt = re.search(r'system_prompt = Template\("""(.*?\{\{ tools \}\}.*?)"""\)', card, re.DOTALL)
    if prompt is None:
        raise click.ClickException(f"the model card of {_CARD} no longer holds its function-calling prompt")
    return prompt[1]


def _code_digest() -> str:
    """Changes whenever code that can change one of our replies does."""
    digest = hashlib.sha256()
    root = Path(apollia_core.__file__).parent
    for path in sorted(root.rglob("*")):
        if path.suffix in (".py", ".so", ".pyd") and str(path.relative_to(root)).startswith(
            _DECIDING_PACKAGES
        ):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _key(model: Path, recipe: str) -> str:
    with model.open("rb") as file:
        weights = hashlib.file_digest(file, "sha256").hexdigest()
    versions = [importlib.metadata.version(name) for name in ("llama-cpp-python", "llguidance")]
    parts: list[Any] = [weights, recipe, versions, bfcl.VERSION, _MAX_TOKENS]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
