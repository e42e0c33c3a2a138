"""Spans, as the real SDK exports them."""

import json
import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from apollia_core import Runtime, ToolCall, react
from apollia_core.errors import BackendError
from apollia_core.testing import ScriptedBackend

pytestmark = pytest.mark.anyio
KNOWN = {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI_")} | {
    "error.type"
}


@pytest.fixture
def spans(monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # The API's own setter works once in a process.
    return exporter.get_finished_spans


def locate(order_id: str) -> str:
    """Say where an order is."""
    with trace.get_tracer("user").start_as_current_span("query"):
        if order_id != "A-17":
            raise KeyError(order_id)
        return "Lyon"


async def task(*replies):
    async with Runtime(backends={"script": ScriptedBackend(replies)}) as runtime:
        ctx = runtime.context(tools=[locate], secrets={"token": "hunter22"})
        await react(ctx, "Track parcels.", "Where is A-17? hunter22", max_tokens=50)


async def test_a_task_holds_its_model_calls_and_tool_calls_and_no_content(spans):
    await task(ToolCall("c1", "locate", {"order_id": "A-17"}), "It is in Lyon.")
    first, query, tool, second, agent = spans()
    assert [span.name for span in spans()] == [
        "chat script",
        "query",
        "execute_tool locate",
        "chat script",
        "invoke_agent",
    ]
    assert [span.parent.span_id for span in (first, tool, second)] == [agent.context.span_id] * 3
    assert query.parent.span_id == tool.context.span_id
    assert (first.kind.name, first.attributes["gen_ai.response.finish_reasons"]) == ("CLIENT", ("tool_call",))
    assert (second.attributes["gen_ai.usage.output_tokens"], tool.attributes["gen_ai.tool.call.id"]) == (
        4,
        "c1",
    )
    assert {name for span in spans() for name in span.attributes} <= KNOWN
    assert not any(word in span.to_json() for span in spans() for word in ("A-17", "Lyon", "Track"))


async def test_content_comes_on_request_and_without_secrets(spans, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    await task(ToolCall("c1", "locate", {"order_id": "A-17"}), "It is in Lyon.")
    last = spans()[-2].attributes
    _, asked, called, answered = json.loads(last["gen_ai.input.messages"])
    assert asked["parts"] == [{"type": "text", "content": "Where is A-17? [secret]"}]
    assert (called["parts"][0]["name"], answered["parts"][0]["response"]) == ("locate", "Lyon")
    assert json.loads(last["gen_ai.output.messages"])[0]["parts"][0]["content"] == "It is in Lyon."


async def test_a_failure_gives_its_type_and_not_its_words(spans):
    with pytest.raises(BackendError):
        await task(ToolCall("c1", "locate", {"order_id": "B-2"}), BackendError("private"))
    ours = [span for span in spans() if span.name != "query"]
    assert [span.attributes.get("error.type") for span in ours] == [
        None,
        "ToolCrashed",
        "BackendError",
        "BackendError",
    ]
    assert not any(word in span.to_json() for span in ours for word in ("private", "B-2"))


async def test_a_stream_that_is_left_ends_its_span_and_is_never_current(spans, chat_model):
    async with (
        Runtime(chat_model) as runtime,
        runtime.llm.stream([{"role": "user", "content": "Hi"}]) as stream,
    ):
        await anext(stream)
        assert not trace.get_current_span().is_recording()
    (span,) = spans()
    assert (span.name, span.attributes["gen_ai.provider.name"]) == (f"chat {chat_model.stem}", "llama.cpp")


def test_a_program_that_does_not_trace_never_imports_it():
    program = """
import sys
from apollia_core import Runtime, react
from apollia_core.testing import ScriptedBackend
with Runtime(backends={"s": ScriptedBackend(["Hi."])}) as runtime:
    runtime.blocking.run(react(runtime.context(), "s", "u"))
assert "opentelemetry" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
