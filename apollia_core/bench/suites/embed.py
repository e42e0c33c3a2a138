"""Embedding WordNet glosses with the default model and MiniLM, beside ONNX Runtime and llama-cpp-python."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import anyio
import click
import numpy as np
from llama_cpp import Llama

from apollia_core import Runtime
from apollia_core.bench.peers.onnx_encoder import onnx_encoder
from apollia_core.bench.report.results import OURS, Metric, Report, Sample
from apollia_core.bench.workloads.vectors import GRANITE, Vectors, glosses, onnx_embedder
from apollia_core.machine import default_threads
from apollia_core.models import resolve

RATE = Metric("throughput", "texts/s", "higher")
COSINE_LOSS = Metric("1 - lowest cosine")  # A cosine itself would round to 1.
CASE = "all-MiniLM-L6-v2"
LLAMA = "llama-cpp-python, defaults"
ONNX = "ONNX Runtime fp32"
TUNED: dict[str, Any] = {"quantisation": "Q8_0", "n_batch": 128, "n_ubatch": 128, "flash_attn": True}

PARTS = ("granite", "minilm")
OPTIONS = [
    click.Option(["--part"], type=click.Choice(PARTS), multiple=True, default=PARTS, show_default=True),
    click.Option(["--texts"], default=1500, help="How many glosses to embed; Granite gets a fifth of them."),
]

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_CALLERS = 32
_GLOSSES_IN_A_LONG_TEXT = 15

Embed = Callable[[list[str]], Vectors]


def run(report: Report, part: Sequence[str] = PARTS, texts: int = 1500) -> None:
    sample = glosses(min(texts, 300) if report.settings.quick else texts)
    threads = report.settings.threads or default_threads()
    if "granite" in part:
        _granite(report, sample[: max(len(sample) // 5, 1)], threads)
    if "minilm" in part:
        _minilm(report, sample, threads)


def _granite(report: Report, short: list[str], threads: int) -> None:
    step = _GLOSSES_IN_A_LONG_TEXT
    long = [". ".join(short[start : start + step]) for start in range(0, len(short), step)]
    with Runtime(embedding_model=GRANITE, threads=threads) as runtime:
        systems: dict[str, Embed] = {OURS: runtime.blocking.embed_many}
        if report.settings.peers:
            try:
                systems[ONNX] = onnx_encoder(GRANITE, threads, int8=False)
                systems["ONNX Runtime int8"] = onnx_encoder(GRANITE, threads, int8=True)
            except ImportError as error:
                report.skip(ONNX, f"{error.name} is missing: pip install 'apollia_core[store-peers]'")
        for embed in systems.values():
            embed(short[:20])
        for case, texts in {"Granite, short texts": short, "Granite, long texts": long}.items():
            expected = systems[ONNX](texts) if ONNX in systems else None
            tokens = anyio.run(runtime.embedder().embed_counted, texts)[1] / len(texts)
            report.note(f"{case}: {len(texts)} of {tokens:.0f} tokens on average, on {threads} threads.")
            report.interleave(
                case, {name: partial(_measure, embed, texts, expected) for name, embed in systems.items()}
            )


def _minilm(report: Report, sample: list[str], threads: int) -> None:
    with ExitStack() as stack:
        runtime = stack.enter_context(Runtime(embedding_model=MODEL, threads=threads))
        systems: dict[str, Embed] = {
            OURS: lambda texts: anyio.run(runtime.llm.embed_many, texts),
            f"{OURS}, {_CALLERS} callers of embed": lambda texts: anyio.run(_one_by_one, runtime, texts),
            LLAMA: stack.enter_context(llama(threads)),
        }
        if report.settings.peers:
            systems["llama-cpp-python, tuned"] = stack.enter_context(llama(threads, **TUNED))
            systems[ONNX] = onnx_embedder(threads)
        reference = ONNX if report.settings.peers else LLAMA
        report.note(f"{len(sample):,} glosses on {threads} threads; cosines are against {reference}.")
        expected = systems[reference](sample)
        for embed in systems.values():
            embed(sample[:20])
        report.interleave(
            CASE, {name: partial(_measure, embed, sample, expected) for name, embed in systems.items()}
        )


@contextmanager
def llama(threads: int, quantisation: str = "F16", **options: Any) -> Iterator[Embed]:
    options |= {"n_threads": threads, "n_threads_batch": threads, "embedding": True, "verbose": False}
    with closing(Llama(str(resolve(f"{MODEL}:{quantisation}")), **options)) as model:
        yield lambda texts: np.array(model.embed(texts, normalize=True), np.float32)


def _measure(embed: Embed, texts: list[str], expected: Vectors | None) -> Sample:
    start = time.perf_counter()
    vectors = embed(texts)
    elapsed = time.perf_counter() - start
    if expected is None:
        return {RATE: len(texts) / elapsed}
    return {RATE: len(texts) / elapsed, COSINE_LOSS: max(0.0, 1 - (vectors * expected).sum(axis=1).min())}


async def _one_by_one(runtime: Runtime, texts: list[str]) -> Vectors:
    vectors: list[list[float]] = [[] for _ in texts]
    rows = iter(range(len(texts)))

    async def caller() -> None:
        for row in rows:
            vectors[row] = await runtime.llm.embed(texts[row])

    async with anyio.create_task_group() as tasks:
        for _ in range(_CALLERS):
            tasks.start_soon(caller)
    return np.array(vectors, np.float32)
