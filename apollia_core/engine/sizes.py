"""How large a cache a model gets on this machine."""

from __future__ import annotations

import logging
import threading
from contextlib import closing

from apollia_core.engine.settings import Settings
from apollia_core.errors import ModelLoadError
from apollia_core.libllama.context import Context
from apollia_core.libllama.model import Model
from apollia_core.machine import memory_limit

logger = logging.getLogger("apollia_core.engine")

SMALLEST_CACHE, LARGEST_CACHE = 4096, 32_768  # tokens, unless the user sets a size
FEWEST_SEQUENCES, MOST_SEQUENCES = 16, 128  # Half may run, and checkpoints have the rest.
STATE_BYTES = 2 << 30  # of recurrent states, on a large machine


def token_limits(model: Model, settings: Settings) -> tuple[int, int]:
    """The most tokens in one request, and in the cache."""
    trained, length, cache = (
        model.trained_context,
        settings.get("context_length"),
        settings.get("cache_tokens"),
    )
    if cache is None:
        affordable = memory_limit() // 8 // model.cache_bytes_per_token // 256 * 256
        cache = max(min(2 * trained, affordable, LARGEST_CACHE), SMALLEST_CACHE, length or 0)
    if not model.on_gpu and cache * model.cache_bytes_per_token > 4 * memory_limit():
        raise ModelLoadError(f"a cache of {cache} tokens does not fit in memory; lower cache_tokens")
    if (length or 0) > trained:
        raise ValueError(f"context_length={length} exceeds the model's {trained} positions")
    return length or min(trained, cache), cache


def sequence_count(model: Model, threads: int, compute_lock: threading.Lock) -> int:
    """llama.cpp reserves a whole recurrent state for each sequence id."""
    if not model.is_recurrent:
        return MOST_SEQUENCES
    with closing(Context(model, 1, 1, threads, compute_lock, own_kernels=False)) as context:
        size = context.probe()
    count = max(FEWEST_SEQUENCES, min(min(memory_limit() // 8, STATE_BYTES) // size, MOST_SEQUENCES))
    logger.info(
        "%s gets %d states of %d KiB, and drafts for lone requests only", model.path, count, size >> 10
    )
    return count
