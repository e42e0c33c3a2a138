"""An embedder for tests of storage, not of meaning: texts are near if they share words."""

import zlib

import anyio
import numpy as np


class WordEmbedder:
    def __init__(self, name="words", dimensions=64, **settings):
        self.identity = {"model": name, **settings}
        self.dimensions = dimensions
        self.documents = []

    async def embed(self, texts, *, kind="document"):
        await anyio.lowlevel.checkpoint()
        if kind == "document":
            self.documents += texts
        return np.array([sum(map(self._vector, text.split() or [""])) for text in texts], np.float32)

    def _vector(self, word):
        seed = zlib.crc32(f"{self.identity['model']} {word}".encode(errors="replace"))
        return np.random.default_rng(seed).normal(size=self.dimensions)
