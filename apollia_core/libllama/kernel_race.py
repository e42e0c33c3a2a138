"""Times our matrix kernels against llama.cpp's on this CPU, once, and decides what to leave to llama.cpp."""

from __future__ import annotations

import json
import math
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
_ROUNDS = 5
_DEPTH = 2048
_ROWS_PER_THREAD, _MOST_ROWS = 4096, 32_768  # More weights than a core's own caches hold, as in a model.
_EXPERTS, _SLOTS = 8, 2
_PROMPT_TOKENS = 64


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


def repacking_wins(results: Mapping[Product, Result], sizes: Mapping[Product, float]) -> bool:
    """llama.cpp repacks all that it can of a model, or nothing. A prompt and a reply count alike."""
    ratios = []
    for phase in zip(*(results[product] for product in sizes), strict=True):
        pairs = list(zip(phase, sizes.values(), strict=True))
        repacked = sum((times.repacked or times.as_stored) * size for times, size in pairs)
        ratios.append(sum(times.as_stored * size for times, size in pairs) / repacked)
    return math.prod(ratios) > MARGIN ** len(ratios)


def race(product: Product, hook: GraphHook, threads: int) -> Result:
    rng = np.random.default_rng(0)
    rows = min(_ROWS_PER_THREAD * threads, _MOST_ROWS)
    stored = np.tile(
        ggml.quantise(rng.standard_normal((16, _DEPTH), np.float32), product.kind), (rows // 16, 1)
    )
    if product.experts:
        stored = stored.reshape(_EXPERTS, rows // _EXPERTS, -1)
    times = []
    for tokens in (1, _PROMPT_TOKENS):
        with ggml.Graph(2 * stored.nbytes + 32 * tokens * rows + (4 << 20)) as graph:
            inputs = rng.standard_normal((tokens, _DEPTH), np.float32)
            if product.experts:
                choices = np.arange(tokens * _SLOTS, dtype=np.int32).reshape(tokens, _SLOTS) % _EXPERTS
                operands = [graph.tensor(inputs[:, None]), graph.tensor(choices)]
            else:
                operands = [graph.tensor(inputs)]
            use = partial(_product, graph, operands)
            ours, plain = (use(graph.weights(stored, product.kind, _DEPTH)) for _ in range(2))
            hook.visit(ours)
            nodes = filter(None, (ours, plain, graph.repacked(stored, product.kind, _DEPTH, use)))
            best = [s / stored.nbytes for s in _best_seconds([graph.runner(node, threads) for node in nodes])]
        times.append(Times(best[0], best[1], best[2] if len(best) > 2 else None))
    return Result(*times)


def _product(graph: ggml.Graph, operands: list[int], weights: int) -> int:
    return graph.node("mul_mat" if len(operands) == 1 else "mul_mat_id", weights, *operands)


def _best_seconds(runs: list[Callable[[], object]]) -> list[float]:
    """Taking turns spreads any other load evenly, and keeps each one's weights out of the nearest caches."""
    best = [math.inf] * len(runs)
    for _ in range(_ROUNDS):
        for index, run in enumerate(runs):
            start = time.perf_counter()
            run()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def remembered(file: Path, run: Callable[[], Result]) -> Result:
    """The result in `file`. If it is missing or damaged, the race is run, and saved where the disk allows."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        saved = json.loads(file.read_bytes())
        result = Result(*(Times(**saved[phase]) for phase in Result._fields))
        if all(min(t.ours, t.plain, t.repacked or t.ours) > 0 for t in result):
            return result
    result = run()
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile("w", dir=file.parent, delete=False) as draft:
            json.dump({phase: times._asdict() for phase, times in result._asdict().items()}, draft)
        Path(draft.name).replace(file)
    return result
