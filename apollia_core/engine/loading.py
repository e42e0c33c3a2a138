"""Puts together everything that one chat model needs, with sizes that suit the machine."""

from __future__ import annotations

import threading
from array import array
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from apollia_core.engine.disk_cache import DiskCache
from apollia_core.engine.engine import Engine
from apollia_core.engine.grammar import Grammars
from apollia_core.engine.job import Job
from apollia_core.engine.prompt import Prompt, PromptBuilder
from apollia_core.engine.sampler import Sampler, Workspace
from apollia_core.engine.threads import default_threads, memory_limit
from apollia_core.errors import ModelLoadError
from apollia_core.libllama import kernels
from apollia_core.libllama.context import Context
from apollia_core.libllama.model import Model
from apollia_core.libllama.vocabulary import Vocabulary
from apollia_core.models import resolve
from apollia_core.streaming import TokenStream
from apollia_core.toolcalls import Dialect
from apollia_core.types import Optimisations, Request

UNREAD_BYTES = 4096  # A request whose consumer is this far behind waits for it.
SMALLEST_CACHE, LARGEST_CACHE = 4096, 32_768  # tokens, unless the user sets a size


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


class LoadedModel:
    def __init__(self, settings: Settings) -> None:
        with ExitStack() as stack:
            path = resolve(settings.model)
            repack = not (settings.optimisations.kernels and kernels.replaces_repacking(path))
            model = Model(path, gpu_layers=settings.gpu_layers, repack=repack)
            stack.callback(model.close)
            self.context_length, cache_tokens = _sizes(model, settings)
            context = Context(
                model,
                cache_tokens,
                settings.threads or default_threads(),
                settings.compute_lock,
                own_kernels=settings.optimisations.kernels,
            )
            stack.callback(context.close)
            self._vocabulary = Vocabulary(model)
            self._prompts = PromptBuilder(
                model, self._vocabulary, context_length=self.context_length, dialect=settings.dialect
            )
            self._grammars = Grammars(self._vocabulary)
            self._workspace = Workspace(len(self._vocabulary.pieces))
            self._forces_tokens = settings.optimisations.forced_tokens
            disk = None
            if settings.prefix_cache_dir and model.can_rewind and settings.optimisations.prefix_sharing:
                disk = DiskCache(Path(settings.prefix_cache_dir).expanduser(), context)
                stack.callback(disk.close)
            self.engine = Engine(context, settings.optimisations, disk)
            stack.callback(self.engine.close)
            self.close = stack.pop_all().close

    def prepare(self, request: Request) -> tuple[Prompt, Job]:
        """Render, tokenise and compile the grammar, on the calling thread rather than the engine's."""
        prompt = self._prompts.build(request)
        limit = self.context_length
        return prompt, Job(
            array("i", prompt.tokens),
            min(limit, len(prompt.tokens) + (request.max_tokens or limit)),
            self._vocabulary,
            Sampler(self._workspace, request.sampling),
            self._grammars.constraint(request, prompt),
            TokenStream(request.stop, capacity=UNREAD_BYTES),
            self._forces_tokens,
            prompt.opening_bias,
        )
