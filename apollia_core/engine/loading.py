"""Puts together everything that one chat model needs."""

from __future__ import annotations

import threading
from array import array
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from os import PathLike

from apollia_core.engine.cache import open_cache
from apollia_core.engine.drafting import Drafter
from apollia_core.engine.engine import Engine
from apollia_core.engine.job import Job
from apollia_core.engine.logprobs import Logprobs
from apollia_core.engine.reading import Reader
from apollia_core.engine.sampler import Sampler, Workspace
from apollia_core.engine.sampling import SamplingDefaults
from apollia_core.engine.seeing import Sight
from apollia_core.engine.settings import Settings
from apollia_core.engine.sizes import context_length, fit_to_gpus, wanted_sizes
from apollia_core.engine.thinking import ThinkingBudget
from apollia_core.grammar.compiler import Grammars
from apollia_core.grammar.worker import Workers
from apollia_core.libllama import kernels
from apollia_core.libllama.context import Context
from apollia_core.libllama.model import Model
from apollia_core.libllama.projector import Projector
from apollia_core.libllama.trial import try_loading
from apollia_core.libllama.vocabulary import Vocabulary
from apollia_core.machine import default_threads
from apollia_core.models.reference import gguf_file, projector_of, resolve
from apollia_core.prompting.builder import Prompt, PromptBuilder
from apollia_core.streaming import TokenStream
from apollia_core.types import Optimisations, Request

COMPILING_THREADS = 4
UNREAD_BYTES = 4096  # A request whose consumer is this far behind waits for it.


class LoadedModel:
    def __init__(self, reference: str | PathLike[str], settings: Settings, compute_lock: threading.Lock):
        self._switches = switches = settings.get("optimisations", Optimisations())
        with ExitStack() as stack:
            try_loading(path := resolve(reference))
            threads = settings.get("threads") or default_threads()
            repack = not (switches.kernels and kernels.replaces_repacking(path, threads))
            placement, sizes = fit_to_gpus(path, settings)
            model = Model(path, **placement, repack=repack)
            stack.callback(model.close)
            if adapter := settings.get("lora"):
                try_loading(path, adapter=(adapter := gguf_file(adapter)))
                model.adapt(adapter)
            sizes = sizes or wanted_sizes(model, settings)
            self.context_length = context_length(model, settings, sizes)
            capacity, sequences = sizes.cache_tokens, sizes.sequences
            context = Context(
                model,
                capacity,
                sequences,
                threads,
                compute_lock,
                own_kernels=switches.kernels,
                cache_type=sizes.cache_type,
            )
            stack.callback(context.close)
            self.vocabulary = Vocabulary(model)
            projector = gguf_file(named) if (named := settings.get("projector")) else projector_of(path)
            sight = None
            if projector:
                load = partial(
                    Projector, threads=threads, compute_lock=compute_lock, own_kernels=switches.kernels
                )
                sight = stack.enter_context(closing(Sight(projector, model, load)))
            self.sight = sight
            self.prompts = PromptBuilder(
                model,
                self.vocabulary,
                self.context_length,
                settings.get("dialect"),
                settings.get("profile"),
                sight.pictures if sight else None,
            )
            compiler = stack.enter_context(closing(Workers("apollia-grammar", COMPILING_THREADS)))
            self._grammars = Grammars(self.vocabulary, compiler)
            self._workspace = Workspace(self.vocabulary.size)
            self._sampling = SamplingDefaults(model)
            cache = open_cache(context, switches.prefix_sharing, settings.get("prefix_cache_dir"))
            stack.callback(cache.close)
            self._wants_anchors = cache.wants_anchors
            self.engine = Engine(context, cache, Drafter(model.is_recurrent, echoes=switches.drafting), sight)
            stack.callback(self.engine.close)
            self.close = stack.pop_all().close

    def prepare(self, request: Request, prompt: Prompt, *, may_compile: bool) -> tuple[Job, Reader]:
        """Runs off the engine's thread. Raises `NotCompiled` where it would have to compile, and may not."""
        limit = self.context_length
        constraint = None
        if self._switches.grammars:
            constraint = self._grammars.constraint(request, prompt, may_compile=may_compile)
        job = Job(
            array("i", prompt.tokens),
            min(limit, len(prompt.tokens) + (request.max_tokens or limit)),
            self.vocabulary,
            Sampler(self._workspace, self._sampling.applied(request.sampling), request.logit_bias),
            constraint,
            TokenStream(capacity=UNREAD_BYTES),
            Reader(request, prompt) if request.stop else None,
            None if prompt.thinking_budget is None else ThinkingBudget(prompt),
            self._switches.forced_tokens,
            self.prompts.anchors(request, prompt) if self._wants_anchors else (),
            None
            if request.logprobs is None
            else Logprobs(self._workspace, self.vocabulary, request.logprobs),
            prompt.segments,
        )
        return job, Reader(request, prompt)

    def scoring(self, request: Request, prompt: Prompt, replies: Sequence[str]) -> list[Job]:
        """Jobs that write these replies, for their log probabilities."""
        jobs = []
        for reply in replies:
            tokens = self.vocabulary.tokenize(reply, continues=True)
            self.prompts.check_length(len(prompt.tokens) + len(tokens) - 1)
            plain = replace(request, pattern=None, logprobs=0, max_tokens=len(tokens))
            jobs.append(self.prepare(plain, prompt, may_compile=False)[0])
            jobs[-1].due += tokens
        return jobs
