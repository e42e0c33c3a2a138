from apollia_core.memory.index.arguments import Floats

class Codec:
    dim: int
    metric: str
    centre: Floats
    record_bytes: int
    row_bytes: int
    def __init__(self, dim: int, metric: str) -> None: ...
    def validate(self, vectors: Floats) -> None: ...
