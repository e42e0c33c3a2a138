"""Replies as plain values that can cross processes, and failures in OpenAI's shape."""

from __future__ import annotations

import logging
from typing import NamedTuple

from pydantic import ValidationError
from pydantic_core import to_json
from starlette.responses import Response

from apollia_core.errors import ApolliaError, BackendError, ContextOverflow, UnsupportedContent
from apollia_core.schemas.validation import describe_errors

EVENT_STREAM = "text/event-stream"
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}

logger = logging.getLogger("apollia_core.serve")


class Part(NamedTuple):
    """A whole reply, or a piece of a stream of events."""

    body: bytes
    status: int = 200
    media_type: str = "application/json"

    def response(self) -> Response:
        return Response(self.body, self.status, _HEADERS.get(self.status), self.media_type)


def document(value: object) -> Part:
    return Part(to_json(value))


def events(*payloads: bytes) -> Part:
    return Part(b"".join([b"data: %b\n\n" % payload for payload in payloads]), media_type=EVENT_STREAM)


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None):
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code


def unsupported(param: str, why: str) -> ApiError:
    return ApiError(400, f"{param}: {why}", param=param, code="unsupported_parameter")


def unknown_model(name: str | None, served: str) -> ApiError:
    message = f"the model {name!r} is not served here: ask for {served!r}, or add the name with --name"
    return ApiError(404, message, param="model", code="model_not_found")


def failure(error: Exception) -> Part:
    known = _classified(error)
    status = known.status
    kind = "server_error" if status >= 500 else "requests" if status == 429 else "invalid_request_error"
    message = str(known).encode(errors="backslashreplace").decode()
    details = {"message": message, "type": kind, "param": known.param, "code": known.code}
    return Part(to_json({"error": details}), status)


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
            return ApiError(400, str(error), param="messages", code="context_length_exceeded")
        case ValueError() | UnsupportedContent():
            return ApiError(400, str(error))
        case ApolliaError():
            logger.warning("a request failed: %s", error)
            return ApiError(503 if isinstance(error, BackendError) and error.retryable else 500, str(error))
    logger.error("a request failed", exc_info=error)
    return ApiError(500, "the server failed; its log has the cause")
