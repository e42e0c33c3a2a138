"""`ctx.memory`. It checks arguments, and does all blocking work off the event loop."""

from __future__ import annotations

import importlib
import logging
import os
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

import anyio
from anyio.to_thread import run_sync

from apollia_core.errors import BackendNotConfigured
from apollia_core.memory import transfer
from apollia_core.memory.database import Database
from apollia_core.memory.entries import Entry, checked_text, event, fact
from apollia_core.memory.store import Scored, Store

if TYPE_CHECKING:
    from apollia_core.memory.semantic import Embedder, SemanticSearch

logger = logging.getLogger("apollia_core.memory")

Mode = Literal["keyword", "semantic", "hybrid"]

_FUSION_OFFSET = 60  # From the paper on reciprocal rank fusion (Cormack, Clarke and Büttcher, 2009).
_FUSION_CANDIDATES = 20


class Memory:
    """One namespace of a store. The file is opened on first use.

    A new store records `embedder`. With `embedder_for`, which opens a model reference, an existing store
    uses the embedder that it recorded; without, it refuses an `embedder` that gives other vectors.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        namespace: str = "default",
        embedder: Embedder | None = None,
        embedder_for: Callable[[str], Embedder] | None = None,
    ) -> None:
        if not checked_text("namespace", namespace):
            raise ValueError("the namespace is empty")
        self.namespace = namespace
        self._database = Database(None if path == ":memory:" else Path(path).expanduser().absolute())
        self._store = Store(self._database, namespace)
        self._embedder = embedder
        self._embedder_for = embedder_for
        self._semantic: SemanticSearch | None = None

    async def record(
        self,
        content: str,
        *,
        importance: float = 0.5,
        task_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        expires_in: timedelta | float | None = None,
    ) -> str:
        """Store an event, and return its id. `expires_in` is a timedelta or seconds."""
        now = time.time()
        entry = event(
            str(uuid.uuid4()), content, importance, task_id, metadata, now, _expiry(now, expires_in)
        )
        await run_sync(self._store.add, [entry])
        return entry.name

    async def remember(
        self,
        key: str,
        value: str,
        *,
        source: str | None = None,
        confidence: float = 1.0,
        expires_in: timedelta | float | None = None,
    ) -> None:
        """Store a fact under a key. It replaces the key's value, unless that has a higher confidence."""
        now = time.time()
        await run_sync(
            self._store.overwrite, fact(key, value, confidence, source, now, _expiry(now, expires_in))
        )

    async def recall(self, key: str) -> str | None:
        entry = await run_sync(self._store.fact, checked_text("key", key))
        return entry.content if entry else None

    async def recall_entry(self, key: str, *, injection_reason: str | None = None) -> dict[str, Any] | None:
        """A fact with its confidence, source and dates. `injection_reason` is logged."""
        logger.debug("recalling %r because %r", key, injection_reason)
        entry = await run_sync(self._store.fact, checked_text("key", key))
        return entry.as_dict() if entry else None

    async def recall_all(
        self, *, limit: int = 100, injection_reason: str | None = None
    ) -> list[dict[str, Any]]:
        """Facts as `recall_entry` gives them, newest first."""
        logger.debug("recalling all facts because %r", injection_reason)
        limit = _checked_limit(limit)
        return await run_sync(lambda: [entry.as_dict() for entry in self._store.newest_facts(limit)])

    async def forget(self, key: str) -> None:
        """Delete the fact with this key, or the event with this id, if there is one."""
        await run_sync(self._store.delete, checked_text("key", key))

    async def search(
        self, query: str, *, limit: int = 10, mode: Mode = "keyword", any_word: bool = False
    ) -> list[dict[str, Any]]:
        """Events and facts, best first. A keyword match needs every word, or one with `any_word`."""
        mode, limit = _checked_mode(mode), _checked_limit(limit)
        if not checked_text("query", query).strip() or not limit:
            return []
        depth = max(limit, _FUSION_CANDIDATES) if mode == "hybrid" else limit
        rankings = []
        # The slow search goes first, so that what is forgotten while it runs is in neither result.
        if mode != "keyword":
            rankings.append(await (await self._semantic_search()).search(query, depth))

        def finish() -> list[dict[str, Any]]:
            if mode != "semantic":
                rankings.append(self._store.search(query, depth, any_word=any_word))
            best = _fused(rankings)[:limit] if mode == "hybrid" else rankings[0].values()
            return [entry.as_hit(score) for entry, score in best]

        return await run_sync(finish)

    async def export(self) -> dict[str, Any]:
        """The namespace's entries, as JSON data."""
        return await run_sync(lambda: transfer.pack(self.namespace, self._store.after(0).values()))

    async def import_data(self, data: Mapping[str, Any], *, replace: bool = False) -> int:
        """Add an export's entries, all or none, and count them. Known ids and keys are skipped.

        `replace` empties the namespace first.
        """
        return await run_sync(lambda: self._store.add(transfer.unpack(data), replace=replace))

    async def reembed(self) -> None:
        """Switch the whole store to this memory's embedder. Other namespaces follow at their next search."""
        await (await self._semantic_search()).reembed()

    def tools(self, *, mode: Mode = "keyword", limit: int = 5) -> list[Callable[..., Awaitable[str]]]:
        """`remember` and `search`, for `react`."""
        mode, limit = _checked_mode(mode), _checked_limit(limit)

        async def remember(key: str, value: str) -> str:
            """Save a fact for later conversations.

            Args:
                key: A short name for the fact. Saving under the same name replaces it.
                value: The fact.
            """
            await self.remember(key, value, source="agent")
            return f"Remembered {key}."

        async def search(query: str) -> str:
            """Look up what was saved in earlier conversations.

            Args:
                query: The words to look for.
            """
            # A model asks in sentences, whose words are seldom all in one entry.
            hits = await self.search(query, limit=limit, mode=mode, any_word=mode == "keyword")
            lines = [f"{hit['key']}: {hit['value']}" if "key" in hit else hit["content"] for hit in hits]
            return "\n".join(lines) or "Nothing found."

        return [remember, search]

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            if self._semantic:
                await run_sync(self._semantic.close)
            await run_sync(self._database.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _semantic_search(self) -> SemanticSearch:
        if self._embedder is None:
            raise BackendNotConfigured("semantic and hybrid search need a memory with an embedder")
        if self._semantic is None:
            # Keyword search needs neither numpy nor the index, whose import would stall the loop.
            module = await run_sync(importlib.import_module, "apollia_core.memory.semantic")
            search = module.SemanticSearch(self._store, self._embedder, self._embedder_for)
            self._semantic = self._semantic or search
        return self._semantic


def _fused(rankings: list[Scored]) -> list[tuple[Entry, float]]:
    fused: Scored = {}
    for ranking in rankings:
        for rank, (row, (entry, _)) in enumerate(ranking.items(), start=1):
            earlier = fused[row][1] if row in fused else 0.0
            fused[row] = entry, earlier + 1 / (_FUSION_OFFSET + rank)
    return sorted(fused.values(), key=lambda scored: -scored[1])


def _expiry(now: float, expires_in: timedelta | float | None) -> float | None:
    if expires_in is None:
        return None
    seconds = expires_in.total_seconds() if isinstance(expires_in, timedelta) else expires_in
    if not isinstance(seconds, int | float) or not seconds >= 0:
        raise ValueError(f"expires_in must be a timedelta or seconds, and not negative; got {expires_in!r}")
    return now + seconds


def _checked_limit(limit: int) -> int:
    if not isinstance(limit, int) or limit < 0:
        raise ValueError(f"limit must be a whole number, and not negative; got {limit!r}")
    return min(limit, 2**62)  # SQLite's integers have 64 bits.


def _checked_mode(mode: Mode) -> Mode:
    if mode not in get_args(Mode):
        raise ValueError(f"mode must be one of {', '.join(get_args(Mode))}; got {mode!r}")
    return mode
