"""Tool calls on a seeded sample of the Berkeley Function Calling Leaderboard's cases."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click
import huggingface_hub

from apollia_core.bench.report.results import OURS, Report
from apollia_core.bench.running.replies import Reply, ask, code_digest, kept_replies, key_of
from apollia_core.bench.scoring import score
from apollia_core.bench.workloads import bfcl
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

_CARD = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def run(report: Report, arms: Sequence[str], cases: int | None, tuning: bool, in_flight: int) -> None:
    count = cases or (16 if report.settings.quick else bfcl.SAMPLE_SIZE)
    chosen = bfcl.tuning_cases(count) if tuning else bfcl.sample(count)
    model = resolve(report.settings.model, progress=True)
    title = f"{len(chosen)} {'tuning ' if tuning else ''}cases, {report.settings.model}"
    for arm in arms:
        switches = {switch.name: arm != "plain" for switch in dataclasses.fields(Optimisations)}
        optimisations = Optimisations(**switches | {"grammars": True})
        card_prompt = _card_prompt() if arm == "card" else ""
        questions = {
            case.id: partial(_ask_as_card, case, card_prompt)
            if card_prompt
            else partial(ask, case.messages, {"tools": case.tools})
            for case in chosen
        }
        key = key_of(model, arm, bfcl.VERSION, card_prompt or code_digest())
        start = partial(Runtime, model, threads=report.settings.threads, optimisations=optimisations)
        report.add(
            title, ARMS[arm], score(chosen, kept_replies(report, ARMS[arm], key, questions, start, in_flight))
        )


async def _ask_as_card(case: bfcl.Case, prompt: str, llm: LlmProxy) -> Reply:
    # The card describes its tools with transformers' get_json_schema, which gives this shape.
    tools = json.dumps([{"type": "function", "function": tool} for tool in case.tools])
    system = {"role": "system", "content": prompt.replace("{{ tools }}", tools)}
    reply = await ask([system, *case.messages], {}, llm)
    return read_as_card(reply["text"], cut_off=reply["cut_off"])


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
