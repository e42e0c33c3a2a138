"""Asking the caller about a dangerous call, now or later."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import NoReturn, TypeAlias

from apollia_core.errors import ApolliaError
from apollia_core.harness.loop.conversation import Conversation
from apollia_core.types import ToolCall

Approve: TypeAlias = Callable[[ToolCall], bool | Awaitable[bool]]


class ApprovalNeeded(ApolliaError):
    """The task has stopped. `history.pending` holds the calls that wait, and `history` can be saved."""

    def __init__(
        self, message: str = "a call waits for approval", history: Conversation | None = None
    ) -> None:
        super().__init__(message)
        self.history = history or Conversation()


def ask_later(call: ToolCall) -> NoReturn:
    """An `approve` hook that stops the task with `ApprovalNeeded`. Your own hook may call it too."""
    raise ApprovalNeeded


async def is_approved(approve: Approve, call: ToolCall) -> bool:
    verdict: object = approve(call)
    if inspect.isawaitable(verdict):
        verdict = await verdict
    if not isinstance(verdict, bool):
        raise ValueError(
            f"approve must return True or False, not {type(verdict).__name__}; {call.name!r} was not run"
        )
    return verdict
