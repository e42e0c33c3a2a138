"""What the router asks of a backend, and what a backend may ask about its caller."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from apollia_core.types import ReplyEvent, Request, Usage

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, slots=True, repr=False)
class Caller:
    """The context that a backend is working for. The defaults are those of a call with no context."""

    secret: Callable[[str], str | None] = lambda name: None
    redact: Callable[[str], str] = str
    charge: Callable[[Usage], object] = lambda usage: None  # for `embed`; a reply's usage is in `Finished`


CALLER = ContextVar("caller", default=Caller())  # noqa: B039  It is frozen.
caller = CALLER.get

FEATURES = ("logprobs", "logit_bias", "pattern", "raw_prompt", "choice_probabilities")  # fields of `Request`


class Backend(Protocol):
    """A backend may also have `max_retries`, `price`, `embedding_price`, `takes_images`, its `features`
    among `FEATURES`, and the methods `count_tokens`, `preview`, `tokenize` and `detokenize`.
    """

    @property
    def context_length(self) -> int | None:
        """The most tokens that one request may hold, where that is known."""

    def generate(self, request: Request) -> AsyncGenerator[ReplyEvent, None]:
        """Yield the reply's events, `Finished` last. Closing the generator stops the work."""

    async def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return one row per text."""

    async def aclose(self) -> None: ...
