"""Bare forward passes with our kernels, against the best of llama-bench's settings.

With no --format or --mixture it runs all of both, and --model itself at depth. Other formats are made from
--model, once.
"""

from __future__ import annotations

import random
import threading
from array import array
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
from gguf import GGMLQuantizationType as Type

from apollia_core.bench import contest
from apollia_core.bench.peers import llama_bench
from apollia_core.bench.report.results import OURS, Metric, Report, Sample
from apollia_core.bench.running.process import in_fresh_process
from apollia_core.bench.running.systems import Setup
from apollia_core.bench.workloads.divergence import divergences
from apollia_core.bench.workloads.formats import MIXTURE, random_model, requantised
from apollia_core.libllama import kernels
from apollia_core.libllama.context import Context
from apollia_core.libllama.library import api
from apollia_core.libllama.model import Model


class Work(NamedTuple):
    """Random tokens of one sequence. As in llama-bench, only the last of each `step` gets logits."""

    tokens: int
    step: int
    depth: int = 0

    @property
    def flags(self) -> str:
        if self.step == 1:
            return f"-p 0 -n {self.tokens} -d {self.depth}"
        return f"-p {self.tokens} -n 0 -d {self.depth} -b {self.step} -ub {self.step}"


WORK = {
    "prompt": Work(512, 512),
    "stream": Work(64, 1),
    "eight": Work(128, 8),
    "deep": Work(64, 1, depth=4096),
}
AS_GIVEN, ERROR = "given", "error"
FORMATS = (
    *("Q4_K_M", "Q8_0", "Q6_K", "Q5_K_M", "Q5_0", "Q4_0", "IQ4_NL", "MXFP4", "IQ4_XS", "Q3_K_M", "Q2_K"),
    *("F16", "BF16"),
)
MIXTURES = ("Q4_K", "MXFP4")

OPTIONS = [
    click.Option(
        ["--format", "formats"],
        type=click.Choice([AS_GIVEN, *FORMATS]),
        multiple=True,
        help=f"Of --model; '{AS_GIVEN}' is its file unchanged. Repeat for several.",
    ),
    click.Option(
        ["--mixture", "mixtures"],
        type=click.Choice(MIXTURES),
        multiple=True,
        help="Of a mixture of experts with random weights, 1.4 GB on disk. Repeat for several.",
    ),
    click.Option(
        ["--work", "works"],
        type=click.Choice([*WORK, ERROR]),
        multiple=True,
        help="A 512-token prompt, one stream, 8 tokens a pass, one stream at depth 4,096, or the error "
        "against F32 arithmetic. "
        "Repeat for several.  [default: prompt and stream, and eight for a mixture]",
    ),
    contest.LLAMA_SERVER,
]

RATE = Metric("rate", "tokens/s", "higher")
SHARE = Metric("in our kernels", "%")
DIVERGENCE = Metric("KL divergence", "millionths of a nat", "lower")

_PASSAGES = 16


def run(
    report: Report,
    formats: Sequence[str],
    mixtures: Sequence[str],
    works: Sequence[str],
    llama_server: Path | None,
) -> None:
    setup = Setup.of(report.settings)
    if not formats and not mixtures:
        formats, mixtures = ([AS_GIVEN], []) if report.settings.quick else (FORMATS, MIXTURES)
        if not works and not report.settings.quick:
            compare(report, f"{AS_GIVEN}, deep", setup, WORK["deep"], llama_server)
    for name, path, usual in _models(setup.model, formats, mixtures):
        for work in works or usual:
            if work == ERROR:
                errors = in_fresh_process(divergences, path, setup.threads, _PASSAGES)
                for system, error in zip((OURS, "llama.cpp"), errors, strict=True):
                    report.add(f"{name}, {work}", system, {DIVERGENCE: 1e6 * error})
            else:
                compare(report, f"{name}, {work}", replace(setup, model=path), WORK[work], llama_server)


def _models(
    model: Path, formats: Sequence[str], mixtures: Sequence[str]
) -> Iterator[tuple[str, Path, list[str]]]:
    for name in formats:
        yield name, model if name == AS_GIVEN else requantised(model, name), ["prompt", "stream"]
    for name in mixtures:
        yield f"mixture {name}", random_model(MIXTURE, Type[name]), ["prompt", "stream", "eight"]


def compare(report: Report, case: str, setup: Setup, work: Work, llama_server: Path | None) -> None:
    settings: Sequence[str] = llama_bench.DEEP_SWEEP if work.depth else llama_bench.SWEEP

    def ours() -> Sample:
        rate, share, target = in_fresh_process(measure, setup.model, setup.threads, work)
        report.note(f"{OURS}'s kernels: {target}")
        return {RATE: rate, SHARE: 100 * share}

    def peer() -> Sample:
        """The first round tries all its settings, and later rounds repeat the best."""
        nonlocal settings
        best = llama_bench.best_run(report, llama_server, setup, work.flags, settings)
        settings = [llama_bench.settings_of(best)]
        return {RATE: best["avg_ts"]}

    report.interleave(case, {OURS: ours} | ({llama_bench.NAME: peer} if report.settings.peers else {}))
    if ratio := report.ratio(case, RATE, llama_bench.NAME):
        report.note(f"{case}: {ratio:.2f}x {llama_bench.NAME} {settings[0]}")


def measure(path: Path, threads: int, work: Work) -> tuple[float, float, str]:
    """Tokens a second, our kernels' share of the arithmetic, and their name."""
    capacity = work.depth + work.tokens
    with (
        closing(Model(path, gpu_layers=0, repack=not kernels.replaces_repacking(path, threads))) as model,
        closing(Context(model, capacity, 1, threads, threading.Lock(), own_kernels=True)) as context,
    ):
        vocabulary = range(api.llama_vocab_n_tokens(model.vocab_pointer))
        evaluate = partial(_evaluate, context, array("i", random.Random(0).choices(vocabulary, k=capacity)))
        evaluate(0, work.depth, work.depth)
        evaluate(
            work.depth, capacity if work.step > 1 else work.depth + 1, work.step
        )  # llama-bench's warm-up
        context.remove(0, work.depth)
        seconds = evaluate(work.depth, capacity, work.step)
        return work.tokens / seconds, context.kernel_shares()[0], context.kernels


def _evaluate(context: Context, tokens: array[int], start: int, end: int, step: int) -> float:
    seconds = 0.0
    while start < end:
        stop = min(start + min(step, context.batch_size), end)
        context.batch.clear()
        context.batch.add(
            tokens[start:stop], position=start, sequence=0, outputs=stop == end or step <= context.batch_size
        )
        seconds += context.decode()
        start = stop
    return seconds
