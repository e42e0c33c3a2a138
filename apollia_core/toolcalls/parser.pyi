from collections.abc import Iterable, Mapping
from typing import Any, final

from apollia_core.toolcalls.dialects import Dialect
from apollia_core.toolcalls.events import Event
from apollia_core.types import ToolSpec

MAX_CALL_BYTES: int

@final
class ToolCallParser:
    def __init__(
        self,
        dialect: str | Dialect,
        tools: Iterable[ToolSpec | Mapping[str, Any]] | None = None,
        *,
        reasoning_open: bool = False,
    ) -> None: ...
    def feed(self, chunk: bytes | bytearray | memoryview | str, /) -> list[Event]: ...
    def close(self) -> list[Event]: ...
