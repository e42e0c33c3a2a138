"""`Runtime`: owns the engines, backends and stores, and builds each agent's `Ctx`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from os import PathLike
from typing import TYPE_CHECKING, Any, Self, Unpack
from weakref import WeakValueDictionary

import anyio
from anyio import to_thread

from apollia_core.backends.base import Backend, Caller
from apollia_core.embedding.encoders import Encoders
from apollia_core.engine.settings import Settings, checked
from apollia_core.llm.blocking import BackgroundLoop, BlockingLlm
from apollia_core.llm.budget import Budget, BudgetMeter
from apollia_core.llm.proxy import LlmProxy
from apollia_core.llm.router import LOCAL, LlmRouter
from apollia_core.memory.loaded import LoadedIndexes
from apollia_core.types import Optimisations, Stats

if TYPE_CHECKING:
    from apollia_core.backends.local import Local
    from apollia_core.harness import Ctx
    from apollia_core.memory import Memory


class Runtime:
    """One set of models and backends, for any number of agents, threads and event loops.

    `async with` and `with` load the chat model on entry and close everything on exit. Without them the
    model loads on first use, and `close()` or `aclose()` ends it. Arguments win over the `config` file.
    """

    def __init__(
        self,
        model: str | PathLike[str] | None = None,
        *,
        embedding_model: str | PathLike[str] | None = None,
        rerank_model: str | PathLike[str] | None = None,
        backends: Mapping[str, Backend] | None = None,
        default_backend: str | None = None,
        fallback: Sequence[str] = (),
        config: str | PathLike[str] | None = None,
        **engine: Unpack[Settings],
    ) -> None:
        settings: dict[str, Any] = {}
        if config is not None:
            from apollia_core.llm.config import load_config

            settings = load_config(config)

        def setting(name: str, argument: Any) -> Any:
            return settings.get(name) if argument is None else argument

        self._engine = checked(settings.get("engine", {}), engine)
        self._compute_lock = threading.Lock()  # Chat and embedding take turns, to keep to `threads` together.
        self._encoders = Encoders(
            setting("embedding_model", embedding_model),
            setting("rerank_model", rerank_model),
            {
                "threads": self._engine.get("threads"),
                "gpu_layers": self._engine.get("gpu_layers"),
                "compute_lock": self._compute_lock,
                "own_kernels": self._engine.get("optimisations", Optimisations()).kernels,
            },
        )
        # Not methods: nothing may refer back to a runtime, so that it is freed as soon as it is dropped.
        self.embedder, self.reranker = self._encoders.embedder, self._encoders.reranker
        self._indexes = LoadedIndexes()
        self._local: Local | None = None
        self._lent: WeakValueDictionary[int, Ctx | Memory] = WeakValueDictionary()
        self._closing = threading.Lock()  # Taken once, and never waited for: a fork may leave it held.

        model = setting("model", model)
        named: dict[str, Backend] = {**settings.get("backends", {}), **(backends or {})}
        _check_backends(named, has_model=model is not None)
        if model is not None:
            from apollia_core.backends.local import Local

            named[LOCAL] = self._local = Local(model, self._engine, self._compute_lock)
        self._router = LlmRouter(
            named,
            embedder=self.embedder,
            reranker=self.reranker,
            default=setting("default_backend", default_backend),
            fallback=fallback or settings.get("fallback", ()),
            context_length=self._engine.get("context_length"),
        )
        self._loop = BackgroundLoop()
        self.llm = LlmProxy(self._router)
        self.blocking = BlockingLlm(self.llm, self._loop)

    def context(
        self,
        *,
        tools: Iterable[Any] = (),
        memory: str | PathLike[str] | None = None,
        namespace: str = "default",
        budget: Budget | None = None,
        secrets: Iterable[str] | Mapping[str, str] = (),
        on_event: Callable[[Any], object] | None = None,
        deps: Any = None,
    ) -> Ctx:
        """Build what one agent works with. `memory` is a database path; the budget's clock starts now."""
        from apollia_core.harness import Ctx, Secrets

        self._router.ensure_open()
        if budget is not None and not isinstance(budget, Budget):
            raise ValueError(f"budget must be a Budget, not {type(budget).__name__}")
        store = None
        if memory is not None:
            from apollia_core.memory import Memory

            # Unless the user chose an embedding model, a store keeps to the one that it was built with.
            embedder_for = None if self._encoders.embedding_model else self.embedder
            store = Memory(
                memory,
                namespace=namespace,
                embedder=self.embedder(),
                embedder_for=embedder_for,
                reranker=self.reranker(),
                loaded=self._indexes,
            )
        meter = BudgetMeter(budget)
        declared = Secrets(secrets)
        ctx = Ctx(
            llm=LlmProxy(self._router, meter, Caller(declared.lookup, declared.redact)),
            loop=self._loop,
            deps=deps,
            memory=store,
            tools=tools,
            budget=meter,
            secrets=declared,
            on_event=on_event,
        )
        self._lent.update({id(part): part for part in (store, ctx) if part is not None})
        return ctx

    def stats(self) -> Stats:
        """The local engine's counters; all zero without a local model."""
        return self._local.stats() if self._local else Stats()

    def __enter__(self) -> Self:
        self._router.ensure_open()
        try:
            if self._local:
                self._local.load()
        except BaseException:
            self.close()
            raise
        return self

    async def __aenter__(self) -> Self:
        return await to_thread.run_sync(self.__enter__)

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def close(self) -> None:
        """`aclose` for plain threads."""
        if self._begin_closing():
            try:
                self._loop.call(self._release)
            finally:
                self._loop.stop()

    async def aclose(self) -> None:
        """Close the contexts that are still open, then the backends and models. Safe to repeat."""
        if self._begin_closing():
            with anyio.CancelScope(shield=True):
                try:
                    await self._release()
                finally:
                    await to_thread.run_sync(self._loop.stop)

    def _begin_closing(self) -> bool:
        self._router.closed = self._encoders.closed = True
        return self._closing.acquire(blocking=False)

    async def _release(self) -> None:
        async with AsyncExitStack() as stack:  # Runs them all, last first, even if one fails.
            for encoder in self._encoders.made():
                stack.push_async_callback(to_thread.run_sync, encoder.close)
            stack.push_async_callback(self._indexes.aclose)
            for backend in self._router.backends.values():
                stack.push_async_callback(backend.aclose)
            for reference in self._lent.valuerefs():
                if (part := reference()) is not None:
                    stack.push_async_callback(part.aclose)

    def __repr__(self) -> str:
        return f"Runtime(backends={list(self._router.backends)}, default_backend={self._router.default!r})"


def _check_backends(backends: Mapping[str, Backend], *, has_model: bool) -> None:
    for name, backend in backends.items():
        if isinstance(backend, type) or not hasattr(backend, "generate"):
            raise ValueError(
                f"backends[{name!r}] must be a backend such as Ollama('qwen3'), not {type(backend).__name__}"
            )
        if name == LOCAL and (has_model or hasattr(backend, "base_url")):
            raise ValueError("the backend name 'local' is kept for the model that runs in this process")
