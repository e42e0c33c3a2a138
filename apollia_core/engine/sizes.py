"""How large a cache a model gets on this machine, and how much of the model goes to its GPUs."""

from __future__ import annotations

import logging
import threading
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict, TypeVar

from apollia_core.engine.settings import Settings
from apollia_core.errors import ModelLoadError
from apollia_core.libllama.context import Context
from apollia_core.libllama.devices import Footprint, free_memory
from apollia_core.libllama.model import Model
from apollia_core.machine import memory_limit

logger = logging.getLogger("apollia_core.engine")
T = TypeVar("T")

SMALLEST_CACHE, LARGEST_CACHE = 4096, 32_768  # tokens, unless the user sets a size
FEWEST_SEQUENCES, MOST_SEQUENCES = 16, 128  # Half may run, and checkpoints have the rest.
STATE_BYTES = 2 << 30  # of recurrent states, on a large machine
GPU_MARGIN = 1 << 30  # bytes left on each GPU, for the driver, the embedder and other programs

_SAMPLE_TOKENS = 512
_CELL_BYTES = 64  # llama.cpp's own record of a cached token


@dataclass(frozen=True)
class Sizes:
    cache_tokens: int
    sequences: int
    cache_type: str = "f16"


class Placement(TypedDict):
    """Keywords of `Model`."""

    gpu_layers: int | None
    cpu_expert_layers: tuple[int, ...]


def _placed(gpu_layers: int | None, cpu_expert_layers: tuple[int, ...] = ()) -> Placement:
    return Placement(gpu_layers=gpu_layers, cpu_expert_layers=cpu_expert_layers)


def footprint(model: Model, sizes: Sizes) -> Footprint:
    context = Context(
        model,
        sizes.cache_tokens,
        sizes.sequences,
        1,
        threading.Lock(),
        own_kernels=False,
        cache_type=sizes.cache_type,
    )
    with closing(context):
        return context.footprint()


def context_length(model: Model, settings: Settings, sizes: Sizes) -> int:
    """The most tokens in one request."""
    return settings.get("context_length") or min(model.trained_context, sizes.cache_tokens)


def wanted_sizes(model: Model, settings: Settings, gpu_bytes: int = 0) -> Sizes:
    """The sizes that the model and the host's memory call for. GPUs may turn out to hold less."""
    trained, length = model.trained_context, settings.get("context_length") or 0
    if length > trained:
        raise ValueError(f"context_length={length} exceeds the model's {trained} positions")
    # Layers differ in their heads, or keep no keys, or a state for each sequence: only llama.cpp knows.
    kind = settings.get("cache_type") or "f16"
    one = footprint(model, Sizes(_SAMPLE_TOKENS, 1, kind))
    two = footprint(model, Sizes(_SAMPLE_TOKENS, 2, kind)) if model.is_recurrent else one
    per_state = two.cache - one.cache
    per_token = (one.cache - per_state) // _SAMPLE_TOKENS + _CELL_BYTES
    per_token_on_host = (2 * one.host_cache - two.host_cache) // _SAMPLE_TOKENS

    share = memory_limit() // 8
    affordable = share // max(per_token_on_host, 1) // 256 * 256
    cache = settings.get("cache_tokens") or max(
        min(2 * trained, affordable, LARGEST_CACHE), SMALLEST_CACHE, length
    )
    if cache >= 2**31 or cache * per_token > memory_limit() + gpu_bytes:
        raise ModelLoadError(f"a cache of {cache} tokens does not fit in memory; lower cache_tokens")
    if not per_state:
        return Sizes(cache, MOST_SEQUENCES, kind)
    logger.info("%s has states of %d KiB, and drafts for lone requests only", model.path, per_state >> 10)
    return Sizes(
        cache, max(FEWEST_SEQUENCES, min(min(share, STATE_BYTES) // per_state, MOST_SEQUENCES)), kind
    )


def fit_to_gpus(path: Path, settings: Settings) -> tuple[Placement, Sizes | None]:
    """Shrink the cache, then move experts and then layers to the CPU, until every GPU keeps its margin.

    What the user has set stays as it is. There are no sizes for a model that is left on the CPU.
    """
    layers = settings.get("gpu_layers")
    if layers == 0 or not (free := free_memory()):
        return _placed(0), None

    def fits(model: Model, sizes: Sizes) -> bool:
        return all(size + GPU_MARGIN <= free[gpu] for gpu, size in footprint(model, sizes).gpus.items())

    def fits_smallest_cache(placement: Placement) -> bool:
        with closing(Model(path, **placement, sizes_only=True)) as model:
            return fits(model, caches[-1])

    room = ", ".join(f"{size >> 20} MiB on {gpu}" for gpu, size in free.items())
    if layers is not None or max(free.values()) > GPU_MARGIN:
        with closing(Model(path, gpu_layers=layers, sizes_only=True)) as model:
            caches = _shrinking(model, settings, sum(free.values()))
            sizes = _first(caches, lambda sizes: fits(model, sizes))
            partial_placements = _retreating(model)
        if sizes or layers is not None:
            sizes = sizes or caches[-1]
            if sizes != caches[0]:
                logger.warning("%s gets a cache of %d tokens (free: %s)", path, sizes.cache_tokens, room)
            return _placed(layers), sizes
        if placement := _first(partial_placements, fits_smallest_cache):
            logger.warning(
                "%s gets %s layers on the GPU, less the experts of %d, and a cache of %d tokens (free: %s)",
                path,
                placement["gpu_layers"] or "all",
                len(placement["cpu_expert_layers"]),
                caches[-1].cache_tokens,
                room,
            )
            return placement, caches[-1]
    logger.warning("%s runs on the CPU (free: %s)", path, room)
    return _placed(0), None


def _shrinking(model: Model, settings: Settings, gpu_bytes: int) -> list[Sizes]:
    """From the wanted sizes down to the least that are of use."""
    wanted = wanted_sizes(model, settings, gpu_bytes)
    tokens = settings.get("cache_tokens") or max(SMALLEST_CACHE, settings.get("context_length") or 0)
    sequences = FEWEST_SEQUENCES if model.is_recurrent else wanted.sequences
    steps = (LARGEST_CACHE - SMALLEST_CACHE) // 256
    return [
        Sizes(
            max(tokens, (tokens + (wanted.cache_tokens - tokens) * step // steps) // 256 * 256),
            sequences + (wanted.sequences - sequences) * step // steps,
            wanted.cache_type,
        )
        for step in range(steps, -1, -1)
    ]


def _retreating(model: Model) -> list[Placement]:
    """Ever less on the GPUs. Experts leave first, since a token reads few of them."""
    count = model.layers
    placements = [
        # Spread evenly, so that each of several GPUs is relieved alike.
        _placed(None, tuple(layer for layer in range(count) if layer * moved % count < moved))
        for moved in range(1, count + 1)
        if model.has_experts
    ]
    experts = tuple(range(count)) if model.has_experts else ()
    return placements + [_placed(layers, experts) for layers in range(count, 0, -1)]


def _first(choices: Sequence[T], fits: Callable[[T], bool]) -> T | None:
    """Each choice needs less than the one before, and the first usually fits."""
    if fits(choices[0]):
        return choices[0]
    index = bisect_left(choices, True, lo=1, key=fits)
    return choices[index] if index < len(choices) else None
