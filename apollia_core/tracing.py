"""OpenTelemetry spans, in the semantic conventions for generative AI.

A program that traces has imported OpenTelemetry to set that up, so this module never imports it. Spans hold
no content, and no error's message, unless the conventions' own variable asks for content.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from typing import Any

from apollia_core.types import Default, LlmResponse, Message, Request

_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_API = "opentelemetry.trace"
_PROVIDERS = {"vertex": "gcp.vertex_ai"}
_FINISH_REASONS = {"tool_use": "tool_call", "max_tokens": "length", "refusal": "content_filter"}
_SETTINGS = ("temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty")
_UNTRACED = nullcontext(None)


class Span:
    """Its attributes are named without the conventions' `gen_ai.`."""

    def __init__(
        self, api: Any, operation: str, target: str, redact: Callable[[str], str], kind: str
    ) -> None:
        self._api, self._operation, self._redact = api, operation, redact
        tracer = api.get_tracer("apollia_core")
        self.inner = tracer.start_span(f"{operation} {target}".strip(), kind=api.SpanKind[kind])
        self._has_content = os.environ.get(_CONTENT_VARIABLE, "").lower() in (
            "true",
            "span_only",
            "span_and_event",
        )
        self.set({"operation.name": operation})

    def set(self, attributes: dict[str, Any]) -> None:
        self.inner.set_attributes({f"gen_ai.{name}": v for name, v in attributes.items() if v is not None})

    def set_content(self, name: str, value: Callable[[], object]) -> None:
        if self._has_content:
            self.set({name: json.dumps(self._redacted(value()), ensure_ascii=False, default=repr)})

    def set_request(self, request: Request, backend: object, name: str) -> None:
        model, provider = str(getattr(backend, "model", name)), getattr(backend, "provider", name)
        self.inner.update_name(f"{self._operation} {model}")
        chosen = {
            key: v
            for key, v in asdict(request.sampling).items()
            if key in _SETTINGS and not isinstance(v, Default)
        }
        self.set(
            {
                f"request.{key}": value
                for key, value in (chosen | {"model": model, "max_tokens": request.max_tokens}).items()
            }
        )
        self.set(
            {
                "provider.name": _PROVIDERS.get(provider, provider),
                "output.type": None if request.schema is None else "json",
            }
        )
        self.set_content("input.messages", lambda: list(map(_in_parts, request.messages)))

    def set_response(self, response: LlmResponse) -> None:
        usage, reason = response.usage, _FINISH_REASONS.get(response.stop_reason, "stop")
        self.set(
            {
                "usage.input_tokens": usage.prompt_tokens,
                "usage.output_tokens": usage.completion_tokens,
                "usage.cache_read.input_tokens": usage.cached_tokens,
                "response.finish_reasons": [reason],
                "response.time_to_first_chunk": response.first_token_ms / 1000,
            }
        )
        self.set_content("output.messages", lambda: [_in_parts(response.message) | {"finish_reason": reason}])

    def fail(self, error: BaseException) -> None:
        if isinstance(error, Exception):  # Being cancelled is no failure.
            self.inner.set_attribute("error.type", type(error).__name__)
            self.inner.set_status(self._api.StatusCode.ERROR)

    def _redacted(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._redacted(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._redacted, value))
        return self._redact(value) if isinstance(value, str) else value


def is_on() -> bool:
    api: Any = sys.modules.get(_API)
    provider = getattr(
        api, "get_tracer_provider", None
    )  # Another thread may be half way through importing it.
    return provider is not None and not isinstance(provider(), api.ProxyTracerProvider)


def traced(
    operation: str, target: str, redact: Callable[[str], str], *, is_call: bool = False
) -> AbstractContextManager[Span | None]:
    """A model's call runs in a generator, so its span is never current: the reader would inherit it."""
    if not is_on():
        return _UNTRACED
    api = sys.modules[_API]
    return _running(
        api, Span(api, operation, target, redact, "CLIENT" if is_call else "INTERNAL"), not is_call
    )


@contextmanager
def _running(api: Any, span: Span, is_current: bool) -> Iterator[Span]:
    try:
        with (
            api.use_span(span.inner, record_exception=False, set_status_on_exception=False)
            if is_current
            else _UNTRACED
        ):
            yield span
    except BaseException as error:
        span.fail(error)
        raise
    finally:
        span.inner.end()


def _in_parts(message: Message) -> dict[str, Any]:
    content = message["content"]
    text = (
        content if isinstance(content, str) else "\n".join(block.get("text", "[image]") for block in content)
    )
    if message["role"] == "tool":
        return {
            "role": "tool",
            "parts": [{"type": "tool_call_response", "id": message["tool_call_id"], "response": text}],
        }
    parts = [
        {"type": kind, "content": said}
        for kind, said in (("reasoning", message.get("reasoning")), ("text", text))
        if said
    ]
    parts += [
        {"type": "tool_call", "id": call["id"], **call["function"]} for call in message.get("tool_calls", ())
    ]
    return {"role": message["role"], "parts": parts}
