import numpy as np
from numpy.typing import NDArray

from apollia_core.memory.index.table import Table

MOST_LANDMARKS: int

def layer_shapes(slots: int) -> list[tuple[int, int]]: ...

class Graph:
    table: Table
    layers: list[NDArray[np.uint32]]
    entry: int
    default_ef: int
    nbytes: int
    def __init__(self, table: Table) -> None: ...
    def restore(self, layers: list[NDArray[np.uint32]], entry: int) -> None: ...
    def set_default_ef(self, ef: int) -> None: ...
    def set_landmarks(self, slots: NDArray[np.uint32]) -> None: ...
    def grow(self, capacity: int) -> None: ...
