"""Answers a request in any of the wire formats, from the events of its replies."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AsyncExitStack, aclosing
from typing import TypeVar

from pydantic_core import to_json

from apollia_core.errors import IncompleteOutput
from apollia_core.lanes import Lane
from apollia_core.llm.proxy import LlmProxy
from apollia_core.llm.stream import LlmStream
from apollia_core.serve.formats.codec import Generation, Writer, total_usage
from apollia_core.serve.parts import (
    EVENT_STREAM,
    STREAM_FOLLOWS,
    ApiError,
    Part,
    document,
    failure,
    not_for_chat,
)
from apollia_core.serve.settings import Settings
from apollia_core.types import CallDelta, Finished, LlmResponse, MalformedCall, ReplyEvent, ToolCall

T = TypeVar("T")

_LARGE_BODY = 64 * 1024  # Checking this much of new schemas would hold up every other stream.
_SLOW = re.compile(rb"pattern|\$ref")  # So can a few of these.
_READING = Lane(8)


async def reading(body: bytes, work: Callable[[], T]) -> T:
    return await _READING.run(work) if len(body) > _LARGE_BODY or _SLOW.search(body) else work()


async def answer(
    kind: type[Generation], llm: LlmProxy, settings: Settings, body: bytes
) -> AsyncGenerator[Part, None]:
    def prepare() -> tuple[Generation, list[LlmStream]]:
        request = kind.read(body)
        if not settings.names_chat_model(request.model):
            raise not_for_chat(request.model, settings.chat_model)
        return request, request.streams(llm)

    request, streams = await reading(body, prepare)
    writer = request.writer(settings.answering_as(request.model))
    choices = [_Choice(writer, index) for index in range(len(streams))]
    if request.stream:
        yield STREAM_FOLLOWS
    try:
        async with aclosing(_in_turn(streams)) as events:
            async for index, event in events:
                if request.stream and (written := choices[index].write(event)):
                    yield Part(written, media_type=EVENT_STREAM)
        responses = list(map(_usable_response, streams))
        usage = total_usage(responses, request.replies_per_prompt)
        if request.stream:
            ending = b"".join(choice.abandon_call() for choice in choices) + writer.ending(responses)
            yield Part(ending, media_type=EVENT_STREAM, usage=usage)
        else:
            yield document(writer.whole(responses), usage)
    except Exception as error:
        yield failure(error, writer.failure)


async def _in_turn(streams: Sequence[LlmStream]) -> AsyncGenerator[tuple[int, ReplyEvent], None]:
    """An event of each reply in turn. All are being written meanwhile, so this needs no tasks."""
    async with AsyncExitStack() as stack:
        replies = {at: await stack.enter_async_context(aclosing(s.events())) for at, s in enumerate(streams)}
        while replies:
            for index, reply in list(replies.items()):
                try:
                    yield index, await anext(reply)
                except StopAsyncIteration:
                    del replies[index]
                except IncompleteOutput as error:  # What was cut off is told by its stop reason.
                    if error.response.stop_reason == "end_turn":
                        raise ApiError(500, str(error), code="invalid_output") from None
                    del replies[index]


def _usable_response(stream: LlmStream) -> LlmResponse:
    response = stream.response
    assert response is not None
    if response.malformed_calls and response.stop_reason in ("end_turn", "tool_use"):
        message = f"the model wrote a tool call that cannot be used: {response.malformed_calls[0].reason}"
        raise ApiError(500, message, code="malformed_tool_call")
    return response


class _Choice:
    """Streams one reply. A call's last brace is held back until the call is known to fit its tool."""

    def __init__(self, writer: Writer, index: int) -> None:
        self._writer, self._index = writer, index
        self._held = ""
        self._is_calling = self._is_broken = False

    def write(self, event: ReplyEvent) -> bytes:
        if isinstance(event, Finished) or self._is_broken:
            return b""
        if isinstance(event, MalformedCall):  # Only the stop reason, or an error, follows.
            self._is_broken = True
            return b""
        if isinstance(event, CallDelta):
            text = self._held + event.text
            sent = text.rstrip("} \t\r\n")
            self._held = text[len(sent) :]
            self._is_calling |= bool(sent)
            return self._writer.piece(self._index, CallDelta(event.id, event.name, sent)) if sent else b""
        written = b""
        if isinstance(event, ToolCall):
            rest = self._held if self._is_calling else to_json(event.arguments).decode()
            written = self._writer.piece(self._index, CallDelta(event.id, event.name, rest))
            self._held, self._is_calling = "", False
        return written + self._writer.piece(self._index, event)

    def abandon_call(self) -> bytes:
        return self._writer.cut_call(self._index) if self._is_calling else b""
