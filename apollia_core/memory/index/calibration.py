"""Raises the default `ef` for data that needs it.

A vector that is about to be added is a fair query: it is like the data, and no link leads from it yet.
"""

import numpy as np

from apollia_core.memory.index.arguments import Floats
from apollia_core.memory.index.core import IndexCore
from apollia_core.memory.index.graph import Graph

EFS = (32, 48, 72, 108, 162, 243)  # The built-in default does as well as the first.
REFERENCE_EF = 512
K = 10
QUERIES = 128
MOST_MISSED = 0.035 * K * QUERIES
FEWEST_VECTORS = 4096


class Calibration:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._index = IndexCore()
        self._index._search_in(graph)
        self._start_over(after=0)

    def queries_wanted(self, adding: int) -> int:
        """How many vectors, from the end of a batch, to pass to `observe` before they are added."""
        self._until_due -= adding
        if self._until_due > 0 or self._graph.table.count + adding < FEWEST_VECTORS:
            return 0
        return min(adding, QUERIES - self._observed)

    def observe(self, queries: Floats) -> None:
        for query in queries:
            nearest = self._index.search(query, K, REFERENCE_EF)[1]
            for rung, ef in enumerate(EFS):
                # By distance, so that one copy is as good as another.
                missed = np.count_nonzero(self._index.search(query, K, ef)[1] > nearest[-1:])
                if not missed:
                    break
                self._missed[rung] += int(missed)
        self._observed += len(queries)
        if self._observed == QUERIES:
            enough = (ef for ef, missed in zip(EFS, self._missed, strict=True) if missed <= MOST_MISSED)
            ef = next(enough, EFS[-1])
            self._graph.set_default_ef(0 if ef == EFS[0] else ef)
            self._start_over(after=self._graph.table.count // 2)

    def _start_over(self, after: int) -> None:
        self._until_due, self._observed, self._missed = after, 0, [0] * len(EFS)
