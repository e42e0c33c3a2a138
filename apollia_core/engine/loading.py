"""Puts together everything that one chat model needs, with sizes that suit the machine."""

from __future__ import annotations

import logging
import threading
from array import array
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from os import PathLike
from pathlib import Path

from apollia_core.engine.cache.checkpoints import UNSETTLED_TOKENS
from apollia_core.engine.cache.disk import DiskCache
from apollia_core.engine.engine import Engine
from apollia_core.engine.job import Job
from apollia_core.engine.matching import common_length
from apollia_core.engine.sampler import Sampler, Workspace
from apollia_core.errors import ModelLoadError
from apollia_core.grammar.compiler import Grammars
from apollia_core.grammar.worker import Worker
from apollia_core.libllama import kernels
from apollia_core.libllama.context import Context
from apollia_core.libllama.model import Model
from apollia_core.libllama.vocabulary import Vocabulary
from apollia_core.machine import default_threads, memory_limit
from apollia_core.models import resolve
from apollia_core.prompting.builder import Prompt, PromptBuilder
from apollia_core.streaming import TokenStream
from apollia_core.toolcalls import Dialect
from apollia_core.types import Optimisations, Request

logger = logging.getLogger("apollia_core.engine")

UNREAD_BYTES = 4096  # A request whose consumer is this far behind waits for it.
SMALLEST_CACHE, LARGEST_CACHE = 4096, 32_768  # tokens, unless the user sets a size
FEWEST_SEQUENCES, MOST_SEQUENCES = 16, 128  # Half may run, and checkpoints have the rest.
STATE_BYTES = 2 << 30  # of recurrent states, on a large machine


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str | PathLike[str]
    context_length: int | None
    cache_tokens: int | None
    threads: int | None
    gpu_layers: int | None
    prefix_cache_dir: str | PathLike[str] | None
    dialect: str | Dialect | None
    optimisations: Optimisations
    compute_lock: threading.Lock

    def __post_init__(self) -> None:
        if self.context_length and self.cache_tokens and self.context_length > self.cache_tokens:
            raise ValueError(f"context_length={self.context_length} exceeds cache_tokens={self.cache_tokens}")


def _sizes(model: Model, settings: Settings) -> tuple[int, int]:
    """The most tokens in one request, and in the cache."""
    trained, cache = model.trained_context, settings.cache_tokens
    if cache is None:
        affordable = memory_limit() // 8 // model.cache_bytes_per_token // 256 * 256
        cache = max(min(2 * trained, affordable, LARGEST_CACHE), SMALLEST_CACHE, settings.context_length or 0)
    if not model.on_gpu and cache * model.cache_bytes_per_token > 4 * memory_limit():
        raise ModelLoadError(f"a cache of {cache} tokens does not fit in memory; lower cache_tokens")
    if (settings.context_length or 0) > trained:
        raise ValueError(f"context_length={settings.context_length} exceeds the model's {trained} positions")
    return settings.context_length or min(trained, cache), cache


def _sequences(model: Model, threads: int, compute_lock: threading.Lock) -> int:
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


class LoadedModel:
    def __init__(self, settings: Settings) -> None:
        with ExitStack() as stack:
            path = resolve(settings.model)
            repack = not (settings.optimisations.kernels and kernels.replaces_repacking(path))
            model = Model(path, gpu_layers=settings.gpu_layers, repack=repack)
            stack.callback(model.close)
            self.context_length, cache_tokens = _sizes(model, settings)
            threads = settings.threads or default_threads()
            context = Context(
                model,
                cache_tokens,
                _sequences(model, threads, settings.compute_lock),
                threads,
                settings.compute_lock,
                own_kernels=settings.optimisations.kernels,
            )
            stack.callback(context.close)
            self._vocabulary = Vocabulary(model)
            self._prompts = PromptBuilder(
                model, self._vocabulary, context_length=self.context_length, dialect=settings.dialect
            )
            self._grammars = Grammars(self._vocabulary)
            self._compiler = stack.enter_context(closing(Worker("apollia-grammar")))
            self._workspace = Workspace(len(self._vocabulary.pieces))
            self._forces_tokens = settings.optimisations.forced_tokens
            self._needs_anchors = settings.optimisations.prefix_sharing and not model.can_rewind
            disk = None
            if settings.prefix_cache_dir and settings.optimisations.prefix_sharing:
                disk = DiskCache(Path(settings.prefix_cache_dir).expanduser(), context)
                stack.callback(disk.close)
            self.engine = Engine(context, settings.optimisations, disk)
            stack.callback(self.engine.close)
            self.close = stack.pop_all().close

    def prepare(self, request: Request) -> tuple[Prompt, Job]:
        """Render, tokenise and compile the grammar, off the engine's thread."""
        prompt = self._prompts.build(request)
        limit = self.context_length
        tokens = array("i", prompt.tokens)
        constrain = partial(self._grammars.constraint, request, prompt)
        return prompt, Job(
            tokens,
            min(limit, len(prompt.tokens) + (request.max_tokens or limit)),
            self._vocabulary,
            Sampler(self._workspace, request.sampling),
            self._compiler.call(constrain) if request.tools or request.schema else constrain(),
            TokenStream(request.stop, capacity=UNREAD_BYTES),
            self._forces_tokens,
            anchors=self._anchors(request, tokens) if self._needs_anchors else (),
        )

    def _anchors(self, request: Request, tokens: array[int]) -> tuple[int, ...]:
        """The end of the system prompt and tools, wherever the template puts them, and of a user's turn."""
        system = takewhile(lambda message: message["role"] == "system", request.messages)
        other = self._prompts.build(replace(request, messages=[*system, {"role": "user", "content": "~"}]))
        shared = common_length(array("i", other.tokens), tokens)
        is_users_turn = request.messages[-1]["role"] == "user"
        return (shared, len(tokens) - UNSETTLED_TOKENS) if is_users_turn else (shared,)
