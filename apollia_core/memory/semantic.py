"""Search by meaning: makes sure of the embedder, embeds what is new, then asks the index."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Literal, Protocol

import anyio
import numpy as np
from anyio.to_thread import run_sync
from numpy.typing import NDArray

from apollia_core.errors import BackendNotConfigured
from apollia_core.memory.store import Scored, Store
from apollia_core.memory.vectors import EmbedderChanged, EmbedderRecord, Vectors

# An embedder is known by the vector it gives this text. So the same weights pass under another path or
# quantisation, and other weights fail under the same name.
_PROBE = "The parcel left Lyon on Tuesday. Le colis est arrivé hier soir, à 18 h."
_SAME_MODEL_COSINE = 0.99
_ENTRIES_PER_COMMIT = 512


class Embedder(Protocol):
    @property
    def identity(self) -> Mapping[str, str]:
        """The reference that reopens the model, under "model", and the settings that change vectors."""

    async def embed(self, texts: list[str], *, kind: Literal["query", "document"]) -> NDArray[np.float32]: ...


class SemanticSearch:
    def __init__(
        self, store: Store, embedder: Embedder, embedder_for: Callable[[str], Embedder] | None
    ) -> None:
        self._vectors = Vectors(store)
        self._path = store.database.path
        self._offered = self._embedder = embedder
        self._embedder_for = embedder_for
        self._generation: str | None = None  # The one that `_embedder` is known to match.
        self._catching_up = anyio.Lock(fast_acquire=True)

    async def search(self, query: str, limit: int) -> Scored:
        while True:
            with suppress(EmbedderChanged):
                embedder, generation = await self._catch_up()
                (vector,) = await embedder.embed([query], kind="query")
                return await run_sync(self._vectors.search, generation, vector, limit)
            self._generation = None

    async def reembed(self) -> None:
        identity, probe = await _examine(self._offered)
        await run_sync(lambda: self._vectors.adopt(identity, probe, replace=True))
        self._generation = None
        await self._catch_up()

    def close(self) -> None:
        self._vectors.close()

    async def _catch_up(self) -> tuple[Embedder, str]:
        async with self._catching_up:
            if self._generation is None:
                self._embedder, self._generation = await self._choose()
            embedder, generation = self._embedder, self._generation
            while entries := await run_sync(self._vectors.unembedded, generation, _ENTRIES_PER_COMMIT):
                vectors = await embedder.embed([entry.text for entry in entries.values()], kind="document")
                await run_sync(self._vectors.put, generation, list(entries), vectors)
                if len(entries) < _ENTRIES_PER_COMMIT:
                    break
            return embedder, generation

    async def _choose(self) -> tuple[Embedder, str]:
        while (record := await run_sync(self._vectors.embedder)) is None:
            identity, probe = await _examine(self._offered)
            await run_sync(functools.partial(self._vectors.adopt, identity, probe, replace=False))
        embedder = self._embedder_for(record.identity["model"]) if self._embedder_for else self._offered
        identity, probe = await _examine(embedder)
        if not _matches(record, identity, probe):
            raise BackendNotConfigured(
                f"the memory at {self._path} was embedded by {record.identity}, and {dict(identity)} gives "
                "other vectors. Use the first, or switch with `await memory.reembed()`"
            )
        return embedder, record.generation


async def _examine(embedder: Embedder) -> tuple[Mapping[str, str], NDArray[np.float32]]:
    (probe,) = await embedder.embed([_PROBE], kind="document")
    return await run_sync(lambda: embedder.identity), probe / np.linalg.norm(probe)


def _matches(record: EmbedderRecord, identity: Mapping[str, str], probe: NDArray[np.float32]) -> bool:
    return (
        {**identity, "model": ""} == {**record.identity, "model": ""}
        and probe.shape == record.probe.shape
        and float(probe @ record.probe) >= _SAME_MODEL_COSINE
    )
