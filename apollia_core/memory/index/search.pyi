from apollia_core.memory.index.arguments import Floats, Keys
from apollia_core.memory.index.graph import Graph

def nearest(
    graph: Graph, queries: Floats, wanted: int, ef: int, allow: Keys | None
) -> tuple[Keys, Floats]: ...
