"""Gives the same failure the same error class, whichever provider reports it."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from apollia_core.errors import ApolliaError, BackendError, ContextOverflow, UnsupportedContent

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|prompt is too long|maximum context length"
    r"|(exceed\w*|longer than|larger than) (the )?(available |max |model's )?context"
    r"|context size has been exceeded|input token count.* exceeds the maximum",
    re.IGNORECASE,
)
_OVERFLOW_COUNTS = [
    re.compile(pattern)
    for pattern in (
        r"(?P<prompt>\d+) tokens > (?P<limit>\d+) maximum",  # Anthropic
        r"context length is (?P<limit>\d+) tokens.*?(?:in|requested|has) (?P<prompt>\d+)",  # OpenAI, vLLM
        r"\((?P<prompt>\d+)(?: tokens)?\) exceeds the [a-z ]+\((?P<limit>\d+)",  # Gemini, llama-server
    )
]
_NO_VISION = re.compile(
    r"(image\w*|multimodal)( \w+){0,3} (not|only) supported|not support (image|vision|multimodal)"
    r"|missing data required for image",
    re.IGNORECASE,
)
_PERMANENT = re.compile(r"insufficient_quota|invalid_|authentication_|permission_|not_found|billing_|_policy")
_MAX_DETAIL = 2000


def from_response(status: int, headers: Mapping[str, str], text: str) -> ApolliaError:
    try:
        body = json.loads(text)
    except (ValueError, RecursionError):
        body = text
    detail = _detail(body)
    retryable = (status in (408, 409, 429) or status >= 500) and "insufficient_quota" not in detail
    if should_retry := headers.get("x-should-retry"):
        retryable = should_retry == "true"
    return _specific(detail, status) or BackendError(
        f"HTTP {status}: {detail}", status=status, retryable=retryable, retry_after=_retry_after(headers)
    )


def from_event(body: Mapping[str, Any]) -> ApolliaError:
    """An error that came inside a stream whose status was 200."""
    error = body.get("error")
    if isinstance(error, dict) and isinstance(error.get("code"), int):
        return from_response(error["code"], {}, json.dumps(body))
    detail = _detail(body)
    return _specific(detail, None) or BackendError(detail, retryable=not _PERMANENT.search(detail))


def _specific(detail: str, status: int | None) -> ApolliaError | None:
    start = detail[:_MAX_DETAIL]
    if status != 429 and _OVERFLOW.search(start):
        counts = next(filter(None, (pattern.search(start) for pattern in _OVERFLOW_COUNTS)), None)
        if counts is None:
            return ContextOverflow(detail)
        return ContextOverflow(detail, int(counts["prompt"]), int(counts["limit"]))
    return UnsupportedContent(detail) if _NO_VISION.search(start) else None


def _detail(body: Any) -> str:
    match body:
        case [inner] | {"error": str() | dict() as inner}:
            return _detail(inner)
        case {"message": str(message)}:
            kinds = [body[key] for key in ("code", "status", "type") if isinstance(body.get(key), str)]
            return f"{message} ({kinds[0]})" if kinds else message
    return str(body).strip() or "no detail was given"


def _retry_after(headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def for_display(message: str, key: str | None) -> str:
    """A server's words, without the key if it echoed it, and fit for a log or a terminal."""
    if key:
        message = message.replace(key, "[key]")
    shown = re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", message[:_MAX_DETAIL])
    return shown + " [...]" if len(message) > _MAX_DETAIL else shown
