"""Times our matrix kernels against llama.cpp's on this CPU, once, and decides what to leave to llama.cpp."""

from __future__ import annotations

import json
import math
import resource
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import numpy as np

from apollia_core.libllama import ggml
from apollia_core.libllama.graph_hook import GraphHook

MARGIN = 1.1  # How much faster llama.cpp must be. A smaller lead is within the noise of so short a race.
_ROUNDS, _MOST_ROUNDS = 4, 12
_DEPTH = 2048
# One token waits for memory, so the weights that take turns must be more than the CPU's caches hold.
_TOKEN_BYTES, _PROMPT_BYTES_PER_THREAD = 24 << 20, 1 << 20
_EXPERTS, _SLOTS = 8, 2
_PROMPT_TOKENS = 64


class Disturbed(Exception):
    """Other programs kept taking the cores, so the times say nothing about the kernels."""


class Product(NamedTuple):
    kind: int  # the ggml type of the weights
    experts: bool


class Times(NamedTuple):
    """Seconds for each byte of weights."""

    ours: float
    plain: float
    repacked: float | None  # None where llama.cpp has no layout of its own

    @property
    def is_lost(self) -> bool:
        return self.plain * MARGIN < self.ours

    @property
    def as_stored(self) -> float:
        return self.plain if self.is_lost else self.ours


class Result(NamedTuple):
    token: Times
    prompt: Times


_TIE = Times(1e-10, 1e-10, None)  # about as long as real ones, beside which it may be weighed


def repacking_wins(results: Mapping[Product, Result], sizes: Mapping[Product, float]) -> bool:
    """llama.cpp repacks all that it can of a model, or nothing. A prompt and a reply count alike."""
    ratios = []
    for phase in zip(*(results[product] for product in sizes), strict=True):
        pairs = list(zip(phase, sizes.values(), strict=True))
        repacked = sum((times.repacked or times.as_stored) * size for times, size in pairs)
        ratios.append(sum(times.as_stored * size for times, size in pairs) / repacked)
    return math.prod(ratios) > MARGIN ** len(ratios)


def race(product: Product, hook: GraphHook, threads: int) -> Result:
    prompt_bytes = min(_PROMPT_BYTES_PER_THREAD * threads, _TOKEN_BYTES)
    heats = ((1, _TOKEN_BYTES), (_PROMPT_TOKENS, prompt_bytes))
    return Result(*(_heat(product, hook, threads, tokens, size) for tokens, size in heats))


def _heat(product: Product, hook: GraphHook, threads: int, tokens: int, size: int) -> Times:
    rng = np.random.default_rng(0)
    some_rows = ggml.quantise(rng.standard_normal((16, _DEPTH)), product.kind)
    experts = min(tokens * _SLOTS, _EXPERTS) if product.experts else 1
    stored = np.tile(some_rows, (experts, -(-size // (experts * some_rows.nbytes)), 1))
    outputs = 4 * tokens * _SLOTS * stored.shape[1]
    with ggml.Graph(2 * stored.nbytes + 3 * outputs + (4 << 20)) as graph:
        inputs = rng.standard_normal((tokens, _DEPTH), np.float32)
        if product.experts:
            choices = np.arange(tokens * _SLOTS, dtype=np.int32).reshape(tokens, _SLOTS) % experts
            operands = [graph.tensor(inputs[:, None]), graph.tensor(choices)]
        else:
            stored, operands = stored[0], [graph.tensor(inputs)]
        use = partial(_product, graph, operands)
        ours, plain = (use(graph.weights(stored, product.kind, _DEPTH)) for _ in range(2))
        hook.visit(ours)
        nodes = filter(None, (ours, plain, graph.repacked(stored, product.kind, _DEPTH, use)))
        best = [s / stored.nbytes for s in best_seconds([graph.runner(node, threads) for node in nodes])]
    return Times(best[0], best[1], best[2] if len(best) > 2 else None)


def _product(graph: ggml.Graph, operands: list[int], weights: int) -> int:
    return graph.node("mul_mat" if len(operands) == 1 else "mul_mat_id", weights, *operands)


def best_seconds(runs: list[Callable[[], object]]) -> list[float]:
    """Taking turns keeps each one's weights out of the caches. A run counts only if it kept its cores."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(_MOST_ROUNDS):
        for run, kept in zip(runs, times, strict=True):
            before, start = _interruptions(), time.perf_counter()
            run()
            seconds = time.perf_counter() - start
            if _interruptions() == before:
                kept.append(seconds)
        if min(map(len, times)) >= _ROUNDS:
            return [min(kept) for kept in times]
    raise Disturbed


def _interruptions() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


def remembered(file: Path, run: Callable[[], Result]) -> Result:
    """The result in `file`. If it is missing or damaged, the race is run, and saved where the disk allows.

    A disturbed race counts as a tie, which keeps our kernels. The next process runs it again.
    """
    with suppress(OSError, ValueError, TypeError, KeyError):
        saved = json.loads(file.read_bytes())
        result = Result(*(Times(**saved[phase]) for phase in Result._fields))
        if all(min(t.ours, t.plain, t.repacked or t.ours) > 0 for t in result):
            return result
    try:
        result = run()
    except Disturbed:
        return Result(_TIE, _TIE)
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile("w", dir=file.parent, delete=False) as draft:
            json.dump({phase: times._asdict() for phase, times in result._asdict().items()}, draft)
        Path(draft.name).replace(file)
    return result
