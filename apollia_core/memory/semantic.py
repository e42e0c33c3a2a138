"""Search by meaning: makes sure of the embedder, embeds what is new, then asks the index."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping
from typing import Literal, Protocol, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from apollia_core.errors import BackendError, BackendNotConfigured
from apollia_core.memory import vectors
from apollia_core.memory.index import VectorIndex
from apollia_core.memory.ranking import Hits, Search
from apollia_core.memory.replica import Behind, Replica, Unsound
from apollia_core.memory.space import Space
from apollia_core.memory.vectors import EmbedderChanged, EmbedderRecord, Floats

logger = logging.getLogger("apollia_core.memory")

# An embedder is known by the vector it gives this text. So the same weights pass under another path or
# quantisation, and other weights fail under the same name.
_PROBE = "The parcel left Lyon on Tuesday. Le colis est arrivé hier soir, à 18 h."
_SAME_MODEL_COSINE = 0.99
# A catch-up commits about this often, which bounds the work that cancelling it loses.
_SECONDS_PER_COMMIT = 0.3
_FEWEST_CHARACTERS, _MOST_CHARACTERS = 500, 500_000
_SECONDS_PER_LOG = 10

Progress: TypeAlias = Callable[[int, int], object]  # The entries embedded so far, and in all.
Ranking: TypeAlias = Callable[[Space, Search, VectorIndex, Floats], Hits]


class Embedder(Protocol):
    @property
    def identity(self) -> Mapping[str, str]:
        """The reference that reopens the model, under "model", and the settings that change vectors."""

    async def embed(self, texts: list[str], *, kind: Literal["query", "document"]) -> Floats: ...


# By id and generation, the embedders that passed the check. It runs the model, so each context must not.
_checked: WeakValueDictionary[tuple[int, str], Embedder] = WeakValueDictionary()


class SemanticSearch:
    def __init__(
        self, replica: Replica, embedder: Embedder, embedder_for: Callable[[str], Embedder] | None
    ) -> None:
        self._replica, self._store = replica, replica.store
        self._reads, self._writes = replica.store.database.reads, replica.store.database.writes
        self._offered = embedder
        self._embedder_for = embedder_for
        self._chosen: tuple[Embedder, str] | None = None  # With the generation that it matches.

    async def search(self, search: Search, ranking: Ranking, on_progress: Progress | None) -> Hits:
        def rank(generation: str, vector: Floats, complete: bool) -> Hits:
            with self._replica.searching(generation, complete=complete) as (space, index):
                return ranking(space, search, index, vector)

        while True:
            embedder, generation = self._chosen or await self._choose()
            (vector,) = await _embed(embedder, [search.text], "query")
            try:
                try:  # Usually nothing is new, and this is the only trip to a thread.
                    return await self._replica.searches.run(rank, generation, vector, True)
                except Behind:
                    await self._embed_backlog(embedder, generation, on_progress)
                    return await self._replica.searches.run(rank, generation, vector, False)
            except (EmbedderChanged, Unsound) as error:
                await self._recover(error)

    async def catch_up(self, on_progress: Progress | None) -> None:
        def build(generation: str) -> None:
            with self._replica.searching(generation, complete=False):
                pass

        while True:
            embedder, generation = self._chosen or await self._choose()
            try:
                await self._embed_backlog(embedder, generation, on_progress)
                return await self._replica.searches.run(build, generation)
            except (EmbedderChanged, Unsound) as error:
                await self._recover(error)

    async def reembed(self, on_progress: Progress | None) -> None:
        await self._writes.run(vectors.adopt, self._store, *await self._examine(self._offered), True)
        self._chosen = None
        await self.catch_up(on_progress)

    async def _recover(self, error: EmbedderChanged | Unsound) -> None:
        self._chosen = None
        if isinstance(error, Unsound):  # Version 1 stored whatever a damaged model returned.
            await self._writes.run(vectors.discard_from, self._store, *error.args)

    async def _embed_backlog(self, embedder: Embedder, generation: str, on_progress: Progress | None) -> None:
        """Embed what is stored by now. Later writes are left, or a steady writer would keep this going."""
        async with self._replica.embedding.held():
            total, last_row = await self._reads.run(vectors.backlog, self._store)
            done, characters, logged = 0, _FEWEST_CHARACTERS, time.monotonic()
            while texts := await self._reads.run(
                vectors.unembedded, self._store, generation, last_row, characters
            ):
                started = time.monotonic()
                embedded = await _embed(embedder, list(texts.values()), "document")
                seconds = time.monotonic() - started
                await self._writes.run(vectors.put, self._store, generation, list(texts), embedded)
                characters = int(characters * min(4, _SECONDS_PER_COMMIT / max(seconds, 1e-6)))
                characters = min(max(characters, _FEWEST_CHARACTERS), _MOST_CHARACTERS)
                done += len(texts)
                if on_progress:
                    on_progress(done, total)
                if started - logged > _SECONDS_PER_LOG:
                    logged = started
                    logger.info("embedded %d of %d entries of %s", done, total, self._store.database.path)

    async def _choose(self) -> tuple[Embedder, str]:
        while (record := await self._reads.run(vectors.embedder, self._store)) is None:
            await self._writes.run(vectors.adopt, self._store, *await self._examine(self._offered), False)
        embedder = self._embedder_for(record.identity["model"]) if self._embedder_for else self._offered
        if (key := (id(embedder), record.generation)) not in _checked:
            identity, probe = await self._examine(embedder)
            if not _matches(record, identity, probe):
                raise BackendNotConfigured(
                    f"the memory at {self._store.database.path} was embedded by {record.identity}, and "
                    f"{dict(identity)} gives other vectors. Use the first, or switch with "
                    "`await memory.reembed()`"
                )
            _checked[key] = embedder
        chosen = self._chosen = embedder, record.generation
        return chosen

    async def _examine(self, embedder: Embedder) -> tuple[Mapping[str, str], Floats]:
        (probe,) = await _embed(embedder, [_PROBE], "document")
        return await self._reads.run(lambda: embedder.identity), probe / np.linalg.norm(probe)


async def _embed(embedder: Embedder, texts: list[str], kind: Literal["query", "document"]) -> Floats:
    embedded = np.asarray(await embedder.embed(texts, kind=kind), np.float32)
    if embedded.ndim != 2 or len(embedded) != len(texts):
        raise BackendError(f"the embedder returned an array of shape {embedded.shape} for {len(texts)} texts")
    if not vectors.are_sound(embedded).all():
        raise BackendError("the embedder returned NaN, infinity or zeros: its model may be damaged")
    return embedded


def _matches(record: EmbedderRecord, identity: Mapping[str, str], probe: Floats) -> bool:
    return (
        {**identity, "model": ""} == {**record.identity, "model": ""}
        and probe.shape == record.probe.shape
        and float(probe @ record.probe) >= _SAME_MODEL_COSINE
    )
