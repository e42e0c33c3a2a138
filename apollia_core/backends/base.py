"""What the router asks of a backend."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from typing import TYPE_CHECKING, Protocol

from apollia_core.types import ReplyEvent, Request

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Backend(Protocol):
    @property
    def context_length(self) -> int | None:
        """The most tokens that one request may hold, where that is known."""

    def generate(self, request: Request) -> AsyncGenerator[ReplyEvent, None]:
        """Yield the reply's events, `Finished` last. Closing the generator stops the work."""

    async def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return one row per text."""

    async def aclose(self) -> None: ...
