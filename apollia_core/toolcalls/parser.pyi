from collections.abc import Iterable, Mapping
from typing import Any, Literal, final

from apollia_core.toolcalls.dialects import Dialect
from apollia_core.types import ToolSpec

MAX_CALL_BYTES: int

@final
class Event:
    @property
    def kind(self) -> Literal["text", "reasoning", "call_start", "arguments", "call", "malformed"]: ...
    @property
    def text(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def arguments(self) -> dict[str, Any]: ...
    @property
    def reason(self) -> str: ...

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
