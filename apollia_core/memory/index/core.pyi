from numpy.typing import ArrayLike

from apollia_core.memory.index.arguments import Floats, Keys, KeysLike
from apollia_core.memory.index.graph import Graph

class IndexCore:
    @property
    def dim(self) -> int: ...
    def _search_in(self, graph: Graph) -> None: ...
    def search(
        self,
        queries: ArrayLike,
        k: int,
        ef: int | None = None,
        allow: KeysLike | None = None,
        threads: int | None = None,
    ) -> tuple[Keys, Floats]:
        """The keys and distances of the min(k, matches) nearest vectors, nearest first."""
