"""Replies as plain values that can cross processes, and failures in a shape that any client reads."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import to_json
from starlette.responses import Response

from apollia_core.errors import (
    ApolliaError,
    BackendError,
    BackendNotConfigured,
    ContextOverflow,
    UnsupportedContent,
)
from apollia_core.schemas.validation import describe_errors
from apollia_core.types import Usage

EVENT_STREAM = "text/event-stream"
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}

logger = logging.getLogger("apollia_core.serve")


class Part(NamedTuple):
    """A whole reply, or a piece of a stream of events."""

    body: bytes
    status: int = 200
    media_type: str = "application/json"
    usage: Usage | None = None  # on a reply's last part, for the log
    event: bytes = b""  # how a failure is written once a stream has begun

    def response(self) -> Response:
        return Response(self.body, self.status, _HEADERS.get(self.status), self.media_type)


STREAM_FOLLOWS = Part(b"", media_type=EVENT_STREAM)


def document(value: object, usage: Usage | None = None) -> Part:
    return Part(to_json(value), usage=usage)


def data(value: object) -> bytes:
    return b"data: %b\n\n" % to_json(value)


def typed(kind: str, **fields: object) -> bytes:
    """An event whose name is also its `type`."""
    return b"event: %b\n%b" % (kind.encode(), data({"type": kind, **fields}))


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        details: object = None,
    ):
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.details = details


def unsupported(param: str, why: str) -> ApiError:
    return ApiError(400, f"{param}: {why}", param=param, code="unsupported_parameter")


def not_for_chat(name: str | None, served: str) -> ApiError:
    message = f"the model {name!r} does not chat: ask for {served!r}"
    return ApiError(404, message, param="model", code="model_not_found")


def failure(error: Exception, as_event: Callable[[dict[str, Any]], bytes] | None = None) -> Part:
    known = _classified(error)
    status = known.status
    kind = "server_error" if status >= 500 else "requests" if status == 429 else "invalid_request_error"
    message = str(known).encode(errors="backslashreplace").decode()
    details: dict[str, Any] = {"message": message, "type": kind, "param": known.param, "code": known.code}
    details |= {"details": known.details} if known.details else {}
    event = as_event(details) if as_event else typed("error", error=details)
    return Part(to_json({"type": "error", "error": details}), status, event=event)


def _classified(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ValidationError():
            first = error.errors()[0]
            code = "unknown_parameter" if first["type"] == "extra_forbidden" else None
            param = str(first["loc"][0]) if first["loc"] else None
            return ApiError(400, describe_errors(error), param=param, code=code)
        case ContextOverflow():
            # Clients tell an overflow by Anthropic's first words, or by llama-server's after them.
            message = f"prompt is too long, and exceeds the available context size: {error}"
            if error.prompt_tokens and error.limit:
                message = (
                    f"prompt is too long: the request ({error.prompt_tokens} tokens) exceeds the available "
                    f"context size ({error.limit} tokens). Shorten it, or raise --context-length"
                )
            return ApiError(400, message, param="messages", code="context_length_exceeded")
        case ValueError() | UnsupportedContent() | BackendNotConfigured():
            return ApiError(400, str(error))
        case ApolliaError():
            logger.warning("a request failed: %s", error)
            return ApiError(503 if isinstance(error, BackendError) and error.retryable else 500, str(error))
    logger.error("a request failed", exc_info=error)
    return ApiError(500, "the server failed; its log has the cause")
