"""`ctx.memory`. It checks arguments, and does all blocking work off the event loop."""

from __future__ import annotations

import json
import logging
import math
import os
import time
import uuid
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from numbers import Real
from pathlib import Path
from typing import Any, Literal, Protocol, Self, TypeVar, get_args

import anyio

from apollia_core.errors import ApolliaError, BackendNotConfigured
from apollia_core.memory import filters, passages, ranking, transfer
from apollia_core.memory.entries import Entry, checked_text, event, expiry, fact
from apollia_core.memory.filters import Where
from apollia_core.memory.loaded import LoadedIndexes
from apollia_core.memory.replica import Replica
from apollia_core.memory.semantic import Embedder, Progress, SemanticSearch
from apollia_core.memory.sharing import replica_of
from apollia_core.memory.store import Store
from apollia_core.memory.vectors import Floats

logger = logging.getLogger("apollia_core.memory")

T = TypeVar("T")
Mode = Literal["keyword", "semantic", "hybrid"]

_RERANKED = 20
_EVENT_KEYS = ("content", "id", "importance", "task_id", "metadata", "expires_in")
_PASSAGE_KEYS = ("source", "passage", "start", "end")


class Reranker(Protocol):
    async def score(self, query: str, texts: list[str]) -> Floats:
        """How well each text answers the query."""


class Memory:
    """One namespace of a store, for any thread and event loop. The file is opened on first use.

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
        reranker: Reranker | None = None,
        loaded: LoadedIndexes | None = None,
    ) -> None:
        if not checked_text("namespace", namespace):
            raise ValueError("the namespace is empty")
        self.namespace = namespace
        file = None if path == ":memory:" else Path(os.path.realpath(os.path.expanduser(path)))
        self._path = file
        self._shared: Replica | None = replica_of(file, namespace)  # None once closed.
        self._loaded = loaded
        self._semantic = embedder and SemanticSearch(self._replica, embedder, embedder_for)
        self._reranker = reranker
        self._store.database.join(user := object())
        self._leave = weakref.finalize(self, self._store.database.leave, user)
        self._keep_loaded(self._replica)

    async def record(
        self,
        content: str,
        *,
        id: str | None = None,
        importance: float = 0.5,
        task_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        expires_in: timedelta | float | None = None,
    ) -> str:
        """Store an event, in place of any with the same id, and return the id."""
        entry = _event(content, id, importance, task_id, metadata, expires_in)
        await self._write(self._store.record, [entry])
        return entry.name

    async def record_many(self, events: Iterable[str | Mapping[str, Any]]) -> list[str]:
        """Store all or none, and return their ids. Each is a text, or a dict of `record`'s arguments."""
        if isinstance(events, str | Mapping) or not isinstance(events, Iterable):
            raise ValueError(f"events must be a list, not {type(events).__name__}")
        items = list(events)

        def write() -> list[str]:
            entries = [_listed_event(position, item) for position, item in enumerate(items)]
            self._store.record(entries)
            return [entry.name for entry in entries]

        return await self._write(write)

    async def add_document(
        self,
        text: str,
        *,
        source: str,
        metadata: Mapping[str, Any] | None = None,
        size: int = 1000,
        overlap: int | None = None,
    ) -> list[str]:
        """Store a text as passages of at most `size` characters, in place of the source's earlier ones."""
        if not checked_text("source", source):
            raise ValueError("the source is empty")
        shared = json.loads(_event(text, metadata=metadata).metadata or "{}")
        if taken := [key for key in _PASSAGE_KEYS if key in shared]:
            raise ValueError(f"a passage has its own {', '.join(taken)}: use other keys in metadata")
        overlap = _count("size", size) // 5 if overlap is None else overlap

        def write() -> list[str]:
            entries = []
            for number, (start, end) in enumerate(passages.spans(text, size, overlap)):
                place = dict(zip(_PASSAGE_KEYS, (source, number, start, end), strict=True))
                entries.append(_event(text[start:end], f"{source}#{number}", metadata=shared | place))
            self._store.replace_document(entries, filters.parse({"source": source}), f"{source}#")
            return [entry.name for entry in entries]

        return await self._write(write)

    async def remember(
        self,
        key: str,
        value: str,
        *,
        source: str | None = None,
        confidence: float = 1.0,
        expires_in: timedelta | float | None = None,
    ) -> bool:
        """Store a fact under a key. False if it was not stored, because the key's value is more confident."""
        now = time.time()
        entry = fact(key, value, confidence, source, now, expiry(now, expires_in))
        return await self._write(self._store.remember, entry)

    async def recall(self, key: str) -> str | None:
        entry = await self._read(self._store.fact, checked_text("key", key))
        return entry.content if entry else None

    async def recall_entry(self, key: str, *, injection_reason: str | None = None) -> dict[str, Any] | None:
        """A fact with its confidence, source and dates. `injection_reason` is logged."""
        logger.debug("recalling %r because %r", key, injection_reason)
        entry = await self._read(self._store.fact, checked_text("key", key))
        return entry.as_dict() if entry else None

    async def recall_all(
        self, *, limit: int = 100, injection_reason: str | None = None
    ) -> list[dict[str, Any]]:
        """Facts as `recall_entry` gives them, newest first."""
        logger.debug("recalling all facts because %r", injection_reason)
        limit = _count("limit", limit)
        return await self._read(lambda: [entry.as_dict() for entry in self._store.newest_facts(limit)])

    async def get(
        self,
        ids: str | Sequence[str] | None = None,
        *,
        where: Where | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> list[dict[str, Any]]:
        """The entries with these ids or keys that pass `where`: in the order asked, or else oldest first."""
        arguments = _names(ids), filters.parse(where), _count("offset", offset)
        most = _count("limit", 2**62 if limit is None else limit)
        return await self._read(lambda: [entry.as_result() for entry in self._store.get(*arguments, most)])

    async def count(self, *, where: Where | None = None) -> int:
        return await self._read(self._store.count, filters.parse(where))

    async def forget(self, key: str | Sequence[str] | None = None, *, where: Where | None = None) -> int:
        """Erase the entries that `get` would return, from the files too, and count them."""
        names, condition = _names(key), filters.parse(where)
        if names is None and condition is None:
            raise ValueError("forget needs a key, an id, or where= with a condition")
        replica = self._replica
        count = await self._write(replica.forget, names, condition)
        self._keep_loaded(replica)
        return count

    async def search(
        self,
        query: str,
        *,
        limit: int = 10,
        mode: Mode = "keyword",
        where: Where | None = None,
        any_word: bool = True,
        min_score: float | None = None,
        rerank: bool | int = False,
        on_progress: Progress | None = None,
    ) -> list[dict[str, Any]]:
        """Events and facts, best first. `rerank` has a cross-encoder order the best 20, or so many."""
        mode, limit, condition = _mode(mode), _count("limit", limit), filters.parse(where)
        if min_score is not None and (not isinstance(min_score, Real) or math.isnan(min_score)):
            raise ValueError(f"min_score must be a number, got {min_score!r}")
        depth = max(limit, _RERANKED if rerank is True else _count("rerank", rerank))
        if rerank and self._reranker is None:
            raise BackendNotConfigured("rerank needs a memory with a reranker")
        if not checked_text("query", query).strip() or not limit:
            return []
        search = ranking.Search(query, depth, condition, any_word)

        def by_keyword() -> ranking.Hits:
            with self._store.reading() as space:
                return ranking.by_keyword(space, search)

        if mode == "keyword":
            hits = await self._read(by_keyword)
        else:
            method = ranking.by_meaning if mode == "semantic" else ranking.by_both
            hits = await self._by_meaning(lambda semantic: semantic.search(search, method, on_progress))
        if rerank and hits and self._reranker:
            scores = await self._reranker.score(query, [entry.text for entry, _ in hits])
            rescored = [(entry, float(score)) for (entry, _), score in zip(hits, scores, strict=True)]
            hits = sorted(rescored, key=lambda hit: -hit[1])[:limit]

        def results() -> list[dict[str, Any]]:
            least = -math.inf if min_score is None else min_score
            return [entry.as_result() | {"score": score} for entry, score in hits if score >= least]

        return await self._read(results) if len(hits) > 100 else results()

    async def catch_up(self, *, on_progress: Progress | None = None) -> None:
        """Embed and index what is new, which the next semantic search would do first."""
        await self._by_meaning(lambda semantic: semantic.catch_up(on_progress))

    async def reembed(self, *, on_progress: Progress | None = None) -> None:
        """Switch the whole store to this memory's embedder. Other namespaces follow at their next search."""
        await self._by_meaning(lambda semantic: semantic.reembed(on_progress))

    async def export(self) -> dict[str, Any]:
        """The namespace's entries, as JSON data."""
        return await self._read(lambda: transfer.pack(self.namespace, self._store.everything()))

    async def import_data(self, data: Mapping[str, Any], *, replace: bool = False) -> int:
        """Add an export's entries, all or none, and count them. Known ids and keys are skipped.

        `replace` empties the namespace first.
        """
        count = await self._write(lambda: self._store.add(transfer.unpack(data), replace=replace))
        if replace:
            await self.forget([])  # What was replaced leaves the log and the saved index.
        return count

    def tools(
        self,
        *,
        mode: Mode = "keyword",
        limit: int = 5,
        where: Where | None = None,
        rerank: bool | int = False,
    ) -> list[Callable[..., Awaitable[str]]]:
        """`remember` and `search`, for `react`."""
        mode, limit = _mode(mode), _count("limit", limit)
        filters.parse(where)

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
            hits = await self.search(query, limit=limit, mode=mode, where=where, rerank=rerank)
            return "\n".join(map(_cited, hits)) or "Nothing found."

        return [remember, search]

    async def aclose(self) -> None:
        replica, self._shared, self._semantic = self._shared, None, None
        if replica:
            with anyio.CancelScope(shield=True):
                if self._loaded is None and replica.nbytes:
                    await replica.searches.run(replica.save)
                await replica.store.database.reads.run(self._leave)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @property
    def _replica(self) -> Replica:
        if (replica := self._shared) is None or (self._loaded and self._loaded.closed):
            raise ApolliaError(f"the memory at {self._path or ':memory:'} is closed")
        return replica

    @property
    def _store(self) -> Store:
        return self._replica.store

    async def _read(self, work: Callable[..., T], *arguments: object) -> T:
        return await self._store.database.reads.run(work, *arguments)

    async def _write(self, work: Callable[..., T], *arguments: object) -> T:
        return await self._store.database.writes.run(work, *arguments)

    async def _by_meaning(self, work: Callable[[SemanticSearch], Awaitable[T]]) -> T:
        replica = self._replica
        if not self._semantic:
            raise BackendNotConfigured("semantic and hybrid search need a memory with an embedder")
        try:
            return await work(self._semantic)
        finally:
            self._keep_loaded(replica)

    def _keep_loaded(self, replica: Replica) -> None:
        if self._loaded:
            self._loaded.keep(replica)


def _event(
    content: str,
    id: str | None = None,
    importance: float = 0.5,
    task_id: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    expires_in: timedelta | float | None = None,
) -> Entry:
    if id == "":
        raise ValueError("the id is empty")
    now, name = time.time(), str(uuid.uuid4()) if id is None else id
    return event(name, content, importance, task_id, metadata, now, expiry(now, expires_in))


def _listed_event(position: int, item: str | Mapping[str, Any]) -> Entry:
    try:
        if not isinstance(item, Mapping):
            return _event(item)
        if "content" not in item or item.keys() - _EVENT_KEYS:
            raise ValueError(f"it needs content, and may have {', '.join(_EVENT_KEYS[1:])}; got {list(item)}")
        return _event(**item)
    except ValueError as error:
        raise ValueError(f"event {position}: {error}") from error


def _cited(hit: dict[str, Any]) -> str:
    """A hit, then where it is from."""
    about = {"date": hit["timestamp"][:10]}
    if hit["kind"] == "semantic":
        text = f"{hit['key']}: {hit['value']}"
        about |= {"source": hit["source"]} if hit["source"] != hit["kind"] else {}
    else:
        text = hit["content"]
        about = {"id": hit["id"], **about, **({"metadata": hit["metadata"]} if hit["metadata"] else {})}
    return f"{text} {json.dumps(about, ensure_ascii=False)}"


def _names(names: str | Sequence[str] | None) -> list[str] | None:
    if names is None:
        return None
    listed = (
        names if isinstance(names, Iterable) and not isinstance(names, str | bytes | Mapping) else [names]
    )
    return [checked_text("a key or id", name) for name in listed]


def _count(name: str, value: int) -> int:
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"{name} must be a whole number, and not negative; got {value!r}")
    return min(value, 2**62)  # SQLite's integers have 64 bits.


def _mode(mode: Mode) -> Mode:
    if mode not in get_args(Mode):
        raise ValueError(f"mode must be one of {', '.join(get_args(Mode))}; got {mode!r}")
    return mode
