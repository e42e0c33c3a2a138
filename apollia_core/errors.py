"""Every failure that is not a malformed argument (those are `ValueError`)."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from apollia_core.types import LlmResponse, Message


class ApolliaError(RuntimeError):
    """The base of this library's errors."""


class BackendNotConfigured(ApolliaError):
    """The call needs a backend, a model or an extra that is not set up."""


class ModelLoadError(ApolliaError):
    """A model could not be found, downloaded, converted or loaded."""


class ContextOverflow(ApolliaError):
    """A prompt does not fit the model's context. A count is None when it is not known."""

    def __init__(self, message: str, prompt_tokens: int | None = None, limit: int | None = None) -> None:
        super().__init__(message)
        self.prompt_tokens = prompt_tokens
        self.limit = limit


class InvalidRequest(ApolliaError, ValueError):
    """Stands in a batch's results for a call that would have raised `ValueError`."""


class UnsupportedContent(ApolliaError):
    """The backend cannot take this kind of content, such as an image."""


class IncompleteOutput(ApolliaError):
    """A `schema=` reply was cut off, or does not fit its schema."""

    def __init__(self, message: str, response: LlmResponse) -> None:
        super().__init__(message)
        self.response = response


class BudgetExceeded(ApolliaError):
    """A limit of the context's `Budget` is spent."""


class StepLimitReached(ApolliaError):
    """`react` used all its steps without reaching an answer."""

    def __init__(self, message: str, transcript: list[Message]) -> None:
        super().__init__(message)
        self.transcript = transcript


class BackendError(ApolliaError):
    """The backend failed. `retryable` says whether the same request may succeed later."""

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        retryable: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retryable = retryable
        self.retry_after = retry_after


class CorruptFile(ApolliaError):
    """A stored file is truncated, damaged or of an unknown version."""
