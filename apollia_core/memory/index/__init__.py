"""A nearest-neighbour index that can also forget. It needs no model and no database."""

from apollia_core.memory.index.vector_index import VectorIndex

__all__ = ["VectorIndex"]
